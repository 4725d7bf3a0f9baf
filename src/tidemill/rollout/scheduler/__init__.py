"""The driver's side of rollouts: the queue, and the pool of runners that it feeds."""
