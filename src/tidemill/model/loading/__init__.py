"""What is decided as a model is loaded: its class, what is refused, and the layers that can take an adapter."""
