# @package _global_
# The quickest way to Kaldi's accuracy: one front end, a small UBM, and one EM iteration after the spectral start.
fusion: false
augmentation: 0
speech_detector: energy
calibration_folds: 2
ubm:
  components: 128
  iterations: 3
  growth_iterations: 3
  growth_frames_per_gaussian: 200
tv:
  iterations: 1
