"""Stories on a real cluster: a throwaway one on this machine, or the one that `--kubeconfig` names."""
