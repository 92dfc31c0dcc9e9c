center: true
