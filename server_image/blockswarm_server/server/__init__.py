"""The block server: the network and the process around an engine."""
