kind: gsv_svm
