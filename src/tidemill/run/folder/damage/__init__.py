"""Finding damage in what a run has stored, and going on in spite of it."""
