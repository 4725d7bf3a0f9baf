"""A step's batch: which tasks it has, their rollouts, their advantages and their metrics."""
