# LDA and WCCN, then one cosine-kernel SVM per enrolled speaker
kind: svm
lda_dim: 200
whiten: false
length: none
shrinkage: 1
