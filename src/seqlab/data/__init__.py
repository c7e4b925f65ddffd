"""LightningDataModules, and the readers, tokeniser and batching behind them."""
