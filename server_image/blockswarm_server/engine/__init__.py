"""Runs a span of blocks for many sessions at once. It knows nothing of the network."""
