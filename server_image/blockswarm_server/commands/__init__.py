"""The subcommands that the `server` extra adds. They import torch only once their arguments are read."""
