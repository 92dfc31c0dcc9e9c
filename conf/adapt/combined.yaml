method: combined
