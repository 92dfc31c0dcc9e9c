defaults:
  - score_defaults
  - common
  - _self_
