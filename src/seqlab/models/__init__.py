"""One architecture a file. Models map vectors to vectors; tasks add embeddings and heads."""
