"""A LoRA adapter whose weights belong to the caller. Its state dict is what PEFT would save."""

from __future__ import annotations

import json
from copy import deepcopy
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from blockswarm.arrays import Array
from blockswarm.checkpoint import Checkpoint
from blockswarm.errors import SwarmError
from blockswarm.inventory import blocks_name
from blockswarm.lora import CONFIG, WEIGHTS, check_options
from blockswarm.protocol import Lora

if TYPE_CHECKING:
    from blockswarm.swarm import Swarm


class Adapter(nn.Module):
    def __init__(self, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        super().__init__()
        _check_trainable(config)
        self.config = config
        for name, tensor in tensors.items():
            *path, leaf = name.split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(leaf, nn.Parameter(tensor.detach().float()))

    @classmethod
    def from_pretrained(cls, folder: str | PathLike[str]) -> Adapter:
        """Reads a folder in PEFT's format, to train it further."""
        return cls(json.loads(Path(folder, CONFIG).read_bytes()), load_file(Path(folder, WEIGHTS)))

    def save_pretrained(self, folder: str | PathLike[str]) -> None:
        """Writes PEFT's format, which `spec.adapters` takes too."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, CONFIG).write_text(self._config_text())
        save_file(self.state_dict(), Path(folder, WEIGHTS), metadata={"format": "pt"})

    def snapshot(self, dtype: str = "float32") -> Lora:
        kind = getattr(torch, dtype)
        tensors = {name: Array.of(weight.detach().to(kind)) for name, weight in self.named_parameters()}
        return Lora(self._config_text(), tensors)

    def _config_text(self) -> str:
        return json.dumps(self.config | {"inference_mode": True}, indent=2, sort_keys=True)


def new_adapter(swarm: Swarm, config: Any) -> Adapter:
    """Has PEFT find the targets in a model without weights, and initialise the matrices."""
    import peft  # takes seconds

    if not isinstance(config, peft.LoraConfig):
        raise SwarmError(f"an adapter is made from a peft.LoraConfig, not from a {type(config).__name__}")
    _check_trainable(_as_saved(config))
    if config.init_lora_weights == "eva":
        raise SwarmError("the LoRA option init_lora_weights='eva' is not supported: it needs the model's activations")
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(swarm.config())
        model = Checkpoint(folder).skeleton(torch.float32)
    blocks, config = blocks_name(model), deepcopy(config)
    try:
        peft.inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    except ValueError as error:
        raise SwarmError(str(error)) from None
    _check_trainable(_as_saved(config))  # PEFT turns some targets, such as experts, into other options
    tensors: dict[str, Tensor] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            if not name.startswith(f"{blocks}.") or not isinstance(layer, peft.tuners.lora.Linear):
                raise SwarmError(f"target_modules selects {name}, but only the blocks' linear layers can be adapted")
            sides = {side: getattr(layer, side)["default"] for side in ("lora_A", "lora_B")}
            for linear in sides.values():
                linear.to_empty(device="cpu").reset_parameters()
            if config.init_lora_weights == "orthogonal":
                layer.orthogonal_init("default")
            else:
                layer.reset_lora_parameters("default", config.init_lora_weights)
            tensors |= {f"base_model.model.{name}.{side}.weight": linear.weight for side, linear in sides.items()}
    config.base_model_name_or_path = swarm.info().name
    return Adapter(_as_saved(config), tensors)


def _as_saved(config: Any) -> dict[str, Any]:
    return json.loads(json.dumps(config.to_dict(), default=sorted))  # sets become lists


def _check_trainable(config: dict[str, Any]) -> None:
    check_options(config)
    if config.get("lora_dropout"):
        raise SwarmError(f"the LoRA option lora_dropout={config['lora_dropout']} is not supported in training; use 0")
