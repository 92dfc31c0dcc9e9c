defaults:
  - enroll_defaults
  - common
  - _self_
