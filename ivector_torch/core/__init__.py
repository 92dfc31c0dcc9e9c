"""What every layer shares: errors, options, the base of all models, containers, memory and threads."""
