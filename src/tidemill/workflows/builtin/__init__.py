"""The environments that a config can name without a file."""
