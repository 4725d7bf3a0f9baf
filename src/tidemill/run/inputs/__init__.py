"""What a user gives a run beside its config: task files, code and models, checked before any weights load."""
