defaults:
  - fuse_defaults
  - common
  - _self_
