"""The commands that use a swarm. Each module has `configure(parser)` and `run(args)`."""
