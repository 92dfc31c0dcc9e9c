coral: true
