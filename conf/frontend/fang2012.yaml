cepstra: 13
mel_bands: 24
detect_speech: true
normalize: [mva, heq]
