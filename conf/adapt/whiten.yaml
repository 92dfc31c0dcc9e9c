whiten: true
