"""Which server should hold which blocks, and the safe way there, as arithmetic on spans and speeds."""
