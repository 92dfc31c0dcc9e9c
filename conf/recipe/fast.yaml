# @package _global_
# The quickest way to Kaldi's accuracy: one front end, a small UBM, and one EM iteration after the spectral start.
fusion: false
augmentation: 0
speech_detector: energy
calibration_folds: 1
frontend: # A third of the audio is skipped. On the development trials, a frame every 16 ms made a twentieth fewer errors.
  frame_ms: 16
  hop_ms: 24
  hangover: 4
  deltas: 1
  delta_window: 1
ubm:
  components: 128
  iterations: 3
  growth_iterations: 3
  growth_frames_per_gaussian: 200
tv:
  iterations: 1
