"""Long tests of recovery, each a command. The suite runs them at a small size."""
