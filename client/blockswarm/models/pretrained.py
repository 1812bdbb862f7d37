"""What makes a distributed model a `PreTrainedModel`: loading, saving, and the parts that a caller can reach.

Its parameters are only what can be trained: prompts, a classifier's head and the caller's adapter. So an optimizer
can take them all, and a saved model is small.
"""

import json
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from blockswarm.blocks import Blocks
from blockswarm.checkpoint import Checkpoint
from blockswarm.ends import Embeddings, load_final_norm
from blockswarm.errors import SwarmError
from blockswarm.models.batch import Prefix
from blockswarm.models.frozen import Frozen, served_checkpoint
from blockswarm.models.head import ClientHead
from blockswarm.models.sequential import RemoteSequential
from blockswarm.shards import WEIGHTS
from blockswarm.swarm import Swarm
from blockswarm.training import Adapter

TUNING_MODES = (None, "ptune", "deep_ptune")
# The settings that the client alone acts on. Any other would have to change what the servers compute.
SETTINGS = (
    *("tuning_mode", "pre_seq_len", "num_labels", "id2label", "label2id", "problem_type"),
    *("pad_token_id", "use_cache", "output_hidden_states", "return_dict"),
)
SAVED, SAVED_ADAPTER = "blockswarm.json", "adapter"


class DistributedPreTrainedModel(PreTrainedModel):
    stock_classes: ClassVar[Any]  # transformers' map from a config's type to the class that this one stands in for

    def __init__(self, checkpoint: Checkpoint, blocks: Blocks, dtype: torch.dtype) -> None:
        super().__init__(config := checkpoint.config)
        self.layers = RemoteSequential(blocks)
        self._frozen = Frozen(checkpoint)
        self.register_buffer("_anchor", torch.empty(0, dtype=dtype), persistent=False)  # follows `to`
        if config.tuning_mode not in TUNING_MODES:
            raise SwarmError(f"tuning_mode must be one of {TUNING_MODES}, not {config.tuning_mode!r}")
        if config.pre_seq_len < 0 or bool(config.pre_seq_len) != bool(config.tuning_mode):
            raise SwarmError("prompt tuning needs both tuning_mode and a positive pre_seq_len")
        if config.tuning_mode:
            self.prompt_embeddings = nn.Embedding(config.pre_seq_len, config.hidden_size)
            nn.init.normal_(self.prompt_embeddings.weight, std=config.initializer_range)
        if config.tuning_mode == "deep_ptune":
            self.intermediate_prompt_embeddings = nn.Embedding(
                config.pre_seq_len, blocks.span.size * config.hidden_size
            )
            nn.init.zeros_(self.intermediate_prompt_embeddings.weight)

    @classmethod
    def from_pretrained(
        cls,
        name: str | PathLike[str],
        *,
        swarm: Swarm | str | None = None,
        token: str | None = None,
        active_adapter: str | Adapter | None = None,
        dtype: torch.dtype | str = "auto",
        **settings: Any,
    ) -> Self:
        """`name` is the model that the swarm serves, or a folder that `save_pretrained` wrote."""
        dtype = settings.pop("torch_dtype", dtype)
        if unknown := sorted(settings.keys() - SETTINGS):
            known = ", ".join(("swarm", "token", "active_adapter", "dtype", *SETTINGS))
            raise TypeError(f"from_pretrained got {', '.join(unknown)}; a distributed model takes {known}")
        if token and token.startswith("hf_"):
            raise SwarmError("token= is the swarm's token; give the hub's in HF_TOKEN")
        folder, saved = Path(name), Path(name, SAVED).is_file()
        if saved:
            description = json.loads((folder / SAVED).read_bytes())
            name, settings = description["model"], description["settings"] | settings
            active_adapter = active_adapter or description["adapter"]
            if active_adapter is None and description["has_own_adapter"]:
                active_adapter = Adapter.from_pretrained(folder / SAVED_ADAPTER)
        blocks = Blocks.of(Swarm.of(swarm, token), active_adapter)
        checkpoint = served_checkpoint(str(name), blocks.info)
        dtype = getattr(torch, blocks.info.dtype if dtype == "auto" else dtype) if isinstance(dtype, str) else dtype
        if "id2label" in settings:
            settings["id2label"] = {int(index): label for index, label in settings["id2label"].items()}
        source = str(checkpoint.folder.absolute() if checkpoint.is_local else name)
        checkpoint.config.update({"tuning_mode": None, "pre_seq_len": 0, "name_or_path": source} | settings)
        # Pipelines and Trainer tell what a model is for by the name of its class.
        named: Any = type(cls.stock_classes[type(checkpoint.config)].__name__, (cls,), {"__module__": cls.__module__})
        model = named(checkpoint, blocks, dtype).eval()
        if saved:
            # The copy of the adapter there is for Trainer, which resumes from this file alone.
            own = {key: tensor for key, tensor in load_file(folder / WEIGHTS).items() if not key.startswith("layers.")}
            if unused := model.load_state_dict(own, strict=False).unexpected_keys:
                raise SwarmError(f"{folder} holds {unused[0]}, which a {cls.__name__} with these settings lacks")
        return model

    def save_pretrained(
        self, folder: str | PathLike[str], is_main_process: bool = True, state_dict: dict[str, Tensor] | None = None
    ) -> None:
        """Saves what can be trained, and which model it is for."""
        if not is_main_process:
            return
        Path(folder).mkdir(parents=True, exist_ok=True)
        adapter = self.layers.blocks.adapter
        description = {
            "model": self.name_or_path,
            "adapter": adapter if isinstance(adapter, str) else None,
            "has_own_adapter": isinstance(adapter, Adapter),  # an earlier save may have left one in the folder
            # id2label gives num_labels, and would undo one that a later caller chose.
            "settings": {name: getattr(self.config, name, None) for name in SETTINGS if name != "num_labels"},
        }
        Path(folder, SAVED).write_text(json.dumps(description, indent=2))
        save_file(state_dict or self.state_dict(), Path(folder, WEIGHTS), metadata={"format": "pt"})
        if isinstance(adapter, Adapter):
            adapter.save_pretrained(Path(folder, SAVED_ADAPTER))

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    @property
    def model(self) -> Self:
        """Code written for a stock or a Petals model looks here, or in `transformer`, for `layers` or `h`."""
        return self

    transformer = model

    @property
    def h(self) -> RemoteSequential:
        return self.layers

    @property
    def embeddings(self) -> Embeddings:
        return self._frozen.get(Embeddings, self.device, self.dtype)

    @property
    def norm(self) -> nn.Module:
        return self._frozen.get(load_final_norm, self.device, self.dtype)

    @property
    def lm_head(self) -> ClientHead:
        return self._frozen.get(ClientHead, self.device, self.dtype)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings.tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head.linear

    def _prefix(self) -> Prefix | None:
        if not (length := self.config.pre_seq_len):
            return None
        hidden = self.embeddings(self.prompt_embeddings.weight.to(self.dtype), torch.arange(length, device=self.device))
        if self.config.tuning_mode == "ptune":
            return Prefix(hidden, None)
        deep = self.intermediate_prompt_embeddings.weight
        return Prefix(hidden, deep.view(length, -1, self.config.hidden_size).transpose(0, 1))
