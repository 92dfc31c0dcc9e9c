defaults:
  - import_kaldi_defaults
  - common
  - _self_
