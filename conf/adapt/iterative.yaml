method: iterative
