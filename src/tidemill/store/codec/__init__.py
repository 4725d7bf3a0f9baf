"""Between a field's values and the bytes that the store keeps."""
