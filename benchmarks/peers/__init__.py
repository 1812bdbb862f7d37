"""The systems that we compare with. Each listens and connects on loopback only."""
