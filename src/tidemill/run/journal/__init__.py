"""The journal: the finished groups and the trained steps that no checkpoint covers yet."""
