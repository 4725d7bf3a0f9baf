"""The scheduler, its queue and its runners."""
