"""Building blocks in plain PyTorch, on packed `(N, D)` activations."""
