"""Configs, runs, studies, reports, checks and commands. A fork need not open this package."""
