# LDA, WCCN and the cosine, as in Li et al. (2014)
kind: cosine
lda_dim: 200
whiten: false
length: none
shrinkage: 1
