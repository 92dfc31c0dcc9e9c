# Eigenvoices, eigenchannels and a diagonal residual, as in Fang et al.
kind: factor_plda
iterations: 20
shrinkage: 1
