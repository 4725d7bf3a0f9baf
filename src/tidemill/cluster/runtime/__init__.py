"""Starting Ray or joining it, privately and with nothing left behind."""
