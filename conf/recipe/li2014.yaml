# @package _global_
# Li, Zhang, He and Liu, "Total Variability Subspace Adaptation Based Speaker Recognition" (2014)
defaults:
  - override /frontend: li2014
  - override /backend: cosine
  - override /norm: zt

fusion: false
augmentation: 0
speech_detector: energy
ubm:
  components: 1024
tv:
  rank: 400
  iterations: 6
  start: random
  minimum_divergence: false
  damping: 0
backend:
  shrinkage: 0
adapt:
  posterior: joint
