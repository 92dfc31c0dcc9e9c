kind: plda
