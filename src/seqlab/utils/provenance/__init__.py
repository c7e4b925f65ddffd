"""Record which source files a computation uses, for runs and for the data cache."""
