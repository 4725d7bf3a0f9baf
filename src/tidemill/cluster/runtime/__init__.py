"""Starting a private Ray cluster or joining an existing one, and cleaning up its processes."""
