"""What every other package shares: experiences, errors, options and seeds."""
