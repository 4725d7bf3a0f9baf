"""How much memory a run will take, from its config and its models' shapes, and what to change if that is too much."""
