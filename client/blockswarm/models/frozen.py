"""The checkpoint's own weights at the model's two ends. Each is fetched when first used, and never trained."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from blockswarm.checkpoint import Checkpoint
from blockswarm.errors import SwarmError
from blockswarm.protocol import ModelInfo

Loader = Callable[[Checkpoint, Any, torch.device], nn.Module]


def served_checkpoint(name: str, info: ModelInfo) -> Checkpoint:
    """The checkpoint that the swarm serves, which `name` must stand for. A copy of a served folder will do."""
    served, commit = info.calibrated_from or (info.name, info.commit)  # calibration leaves the ends as they were
    if not Path(name).is_dir() and name.lower() != served.lower():
        raise SwarmError(f"this swarm serves {served}, not {name}", "not_found")
    checkpoint = Checkpoint(name, commit)
    if checkpoint.commit not in (commit, info.commit):
        raise SwarmError(f"this swarm serves {served}, and {name} holds other weights", "not_found")
    return checkpoint


class Frozen:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._loaded: dict[Loader, nn.Module] = {}

    def get(self, load: Loader, device: torch.device, dtype: torch.dtype) -> Any:
        with torch.inference_mode(False):  # whoever needs it first, a backward pass may need it later
            if load not in self._loaded:
                module = load(self.checkpoint, self.checkpoint.skeleton(dtype), device)
                self._loaded[load] = module.requires_grad_(False)
            return self._loaded[load].to(device, dtype)
