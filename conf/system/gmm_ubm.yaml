kind: gmm_ubm
