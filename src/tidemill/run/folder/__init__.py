"""What a run stores: its manifest, ledger, metrics, rollouts and checkpoints."""
