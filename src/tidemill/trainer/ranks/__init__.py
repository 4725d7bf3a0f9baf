"""What a trainer asks of its device: as a lone process, as one of several ranks, or taking turns with a server."""
