kind: ivector
