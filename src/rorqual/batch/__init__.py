"""The flat batch of tokens that one step runs, and the host-side metadata that describes it."""
