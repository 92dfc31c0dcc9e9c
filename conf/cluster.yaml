defaults:
  - cluster_defaults
  - common
  - _self_
