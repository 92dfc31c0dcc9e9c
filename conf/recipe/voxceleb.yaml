# @package _global_
# Kaldi's i-vector recipe for VoxCeleb (egs/voxceleb/v1): a full-covariance UBM, LDA and PLDA.
defaults:
  - override /frontend: voxceleb

fusion: false
augmentation: 0
speech_detector: energy
calibration_folds: 0 # as in Kaldi, the scores are PLDA's
ubm:
  components: 2048
  covariance: full
  top: 8 # Kaldi takes 20, and these hold nine tenths of their posterior mass
  iterations: 2
  frames_per_gaussian: 600
  growth_iterations: 3
  growth_frames_per_gaussian: 200
tv:
  rank: 400
backend:
  lda_dim: 200
