"""Runs a manifest on one machine: the operator's reconciler, with processes in place of pods. It imports no torch."""
