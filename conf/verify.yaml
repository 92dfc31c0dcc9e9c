defaults:
  - verify_defaults
  - common
  - _self_
