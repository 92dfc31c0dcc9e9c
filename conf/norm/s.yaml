method: s
