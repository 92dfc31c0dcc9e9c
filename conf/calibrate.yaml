defaults:
  - calibrate_defaults
  - common
  - _self_
