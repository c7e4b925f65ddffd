"""Helpers for files, configs, provenance, the console, hardware and plotting."""
