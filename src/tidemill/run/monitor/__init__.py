"""What a user sees of a run: the terminal, its live status, warnings and trackers."""
