"""What makes a long job safe: shards, the cache, checkpoints, locks and several processes."""
