defaults:
  - inspect_defaults
  - common
  - _self_
