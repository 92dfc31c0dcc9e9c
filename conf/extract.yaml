defaults:
  - extract_defaults
  - common
  - _self_
