"""The storage unit process, which holds the bytes of the rows."""
