"""A model on its way from its files to a device and back: its class, what is refused, and where an adapter can go."""
