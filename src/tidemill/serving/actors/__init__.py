"""The processes that hold a model, or stand for a server that does."""
