"""The worker's side of rollouts: the actor that runs workflows, and writes their experience."""
