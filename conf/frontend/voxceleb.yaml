# Kaldi's own MFCCs, energy detector and sliding mean, as its VoxCeleb recipe sets them
kind: kaldi
cepstra: 24
mel_bands: 30
deltas: 2
delta_window: 3
normalize: [sliding_mean]
window: 300
