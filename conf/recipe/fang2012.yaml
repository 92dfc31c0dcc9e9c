# @package _global_
# Fang, Lin and Liao's PLDA system for NIST SRE 2012. The paper gives no sizes; these are li2014's.
defaults:
  - override /frontend: fang2012
  - override /backend: factor_plda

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
backend:
  scoring: cosine
  shrinkage: 0
