# As in Kaldi's SRE16 recipe: centre on the new domain, then widen the PLDA covariances.
center: true
kaldi: true
