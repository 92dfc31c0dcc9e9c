center: true
cluster: true
