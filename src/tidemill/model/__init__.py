"""Finding and loading a model, its chat template, and attention over shared prefixes."""
