"""`seqlab inspect`: figures of a trained model's attention weights and input attributions."""
