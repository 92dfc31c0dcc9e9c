channel: true
