"""How a completion is scored."""
