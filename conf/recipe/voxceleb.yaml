# @package _global_
# Kaldi's i-vector recipe for VoxCeleb (egs/voxceleb/v1): a full-covariance UBM, LDA and PLDA.
defaults:
  - override /frontend: voxceleb

fusion: false
augmentation: 0
speech_detector: energy
calibration_folds: 1
ubm:
  components: 2048
  covariance: full
tv:
  rank: 400
backend:
  lda_dim: 200
