"""The Trainer of `seqlab train`, and the callbacks that decide its result."""
