"""Attention over many sequences in one flat, unpadded batch, in memory that is linear in its tokens."""
