cepstra: 13
mel_bands: 24
preemphasis: 0.95
detect_speech: true
drop_quietest: 0.25
normalize: [mean, warp]
window: 301 # 3 s
