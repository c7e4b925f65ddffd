"""From overrides to a validated config, and from stored configs to the current format."""
