"""Finding, checking and reading checkpoints, and random weights in their formats."""
