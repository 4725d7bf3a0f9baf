"""What keeps a process going: its clock, waits, connections, imports and restarts."""
