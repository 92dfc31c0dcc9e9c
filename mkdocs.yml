site_name: ivector_torch
site_description: Speaker verification and diarization with i-vectors, in PyTorch
use_directory_urls: false # so that site/index.html works without a server

theme:
  name: readthedocs
  highlightjs: false # It would be fetched from elsewhere. Pygments colours the code instead.
  navigation_depth: 3
extra_css: [tables.css]

markdown_extensions:
  - toc: { permalink: true }
  - codehilite: { guess_lang: false, noclasses: true }

validation: # With --strict, each of these fails the build.
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Quick start: index.md
  - Guide:
      - identify.md
      - diarization.md
      - training.md
      - adaptation.md
      - networks.md
      - python.md
      - data.md
      - kaldi.md
      - scale.md
  - Background:
      - method.md
      - results.md
      - architecture.md
  - Reference:
      - Commands and keys: reference/commands.md
      - Output files: reference/outputs.md
      - Python API: reference/python.md
