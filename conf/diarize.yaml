defaults:
  - diarize_defaults
  - common
  - _self_
