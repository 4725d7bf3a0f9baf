"""Encoding a field's values as the bytes that the store keeps, and decoding them."""
