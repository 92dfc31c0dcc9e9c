# The defaults live in the option classes. adapt and recipe must stay out of this list, or `+adapt=` would fail.
defaults:
  - train_defaults
  - common
  - _self_
  - system: ivector
  - frontend: default
  - backend: plda
  - norm: none
