"""`Policy`: a run's engine and trainer in the user's own process, for the user's own loop. No Ray."""
