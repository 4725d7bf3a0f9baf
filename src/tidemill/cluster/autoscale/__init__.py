"""The autoscaler: it applies the strategy to the load, and leases each new node to the run."""
