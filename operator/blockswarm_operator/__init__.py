"""The ModelSwarm resource and the decisions that keep a swarm true to it. Nothing here imports torch."""
