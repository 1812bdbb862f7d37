"""The reconciler's shell on Kubernetes: objects built from a spec, and a worker for each swarm that writes them."""
