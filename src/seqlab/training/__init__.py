"""The optimiser, its schedule, and the callbacks that a task gets in any Trainer."""
