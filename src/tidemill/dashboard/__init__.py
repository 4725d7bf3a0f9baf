"""The web dashboard. It only reads run folders, and asks live runs for their status."""
