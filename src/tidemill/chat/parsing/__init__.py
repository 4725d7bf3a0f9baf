"""From a reply's text to its parts. Start at `parser.py`."""
