"""From one config to one run directory, and back."""
