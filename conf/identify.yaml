defaults:
  - identify_defaults
  - common
  - _self_
