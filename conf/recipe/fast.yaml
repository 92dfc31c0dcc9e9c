# @package _global_
# The quickest way to Kaldi's accuracy: one front end, a small UBM, and one EM iteration after the spectral start.
fusion: false
augmentation: 0
speech_detector: energy
calibration_folds: 2
frontend: # On the development trials these frames did as well as 25 ms every 10 ms with two orders of deltas.
  frame_ms: 16
  hop_ms: 16
  hangover: 6
  deltas: 1
  delta_window: 1
ubm:
  components: 128
  iterations: 3
  growth_iterations: 3
  growth_frames_per_gaussian: 200
tv:
  iterations: 1
