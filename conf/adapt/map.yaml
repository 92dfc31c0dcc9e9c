method: map
iterations: 3
