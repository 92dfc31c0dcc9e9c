# The defaults live in the option classes. adapt and recipe must stay out of this list, or `+adapt=` would fail.
# No group has a default choice, so that with `model=` a stored recipe changes only where the user chose.
defaults:
  - train_defaults
  - common
  - _self_
  - system: null
  - frontend: null
  - backend: null
  - norm: null
