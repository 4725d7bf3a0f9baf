"""What clients, controllers and units share: the messages, and the sockets and shared memory that carry them."""
