"""The training loop that every network uses, with its checkpoints, sampler and hardware estimates."""
