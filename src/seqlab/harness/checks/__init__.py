"""`seqlab check`: test the contracts that every model must satisfy, on random inputs."""
