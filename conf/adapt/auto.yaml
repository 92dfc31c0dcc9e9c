auto: true
