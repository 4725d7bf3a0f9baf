"""Models as Ray actors, and how workflows call them."""
