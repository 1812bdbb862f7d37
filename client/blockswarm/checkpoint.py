"""A transformers checkpoint, on the hub or in a folder, read a module at a time.

`from_pretrained` fetches every shard and fills the whole model. Here the stock class is built without weights, and a
shard is fetched only when one of its tensors is asked for. Remote code and pickled weights are never run.
"""

import hashlib
import json
import re
from collections.abc import Collection
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from blockswarm.downloads import download, drop_damaged, is_intact
from blockswarm.errors import SwarmError

FAMILIES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("gemma2", "gemma3", "gemma3_text", "phi3", "gpt2", "falcon", "bloom"),
)
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# The model's settings, and the files that transformers' tokenizers read. A server hands them to gateways.
DESCRIPTIONS = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json", "tiktoken.model", "tokenizer.*.json"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "bpe.codes", "emoji.json"),
)

Reason = Literal["ModelNotFound", "ModelGated", "ModelUnsupported", "LoadFailed"]


class CheckpointError(SwarmError):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message, "not_found" if reason == "ModelNotFound" else "invalid")
        self.reason: Reason = reason


def fetch(source: str, revision: str, files: Collection[str]) -> Path:
    """The folder that holds those of `files` that `source`, a folder or a hub repository, has."""
    if Path(source).is_dir():
        return Path(source)
    if Path(source).is_absolute():
        raise CheckpointError("ModelNotFound", f"there is no folder {source}")
    try:
        folder = Path(snapshot_download(source, revision=revision, allow_patterns=list(files)))
    except GatedRepoError:
        raise CheckpointError("ModelGated", f"{source} is gated: accept its terms and give a hub token") from None
    except RevisionNotFoundError:
        raise CheckpointError("ModelNotFound", f"{source} has no revision {revision!r}") from None
    except (RepositoryNotFoundError, HFValidationError):
        raise CheckpointError("ModelNotFound", f"the hub has no {source}, or it is private and needs a token") from None
    except Exception as error:  # of the disk, of HTTP or of Xet
        cause = _cause(error)
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            message = f"the hub answers {cause.response.status_code} for {source}: check its name and your token"
            raise CheckpointError("ModelNotFound", message) from None
        raise CheckpointError("LoadFailed", f"cannot fetch {source}: {cause}") from error
    if damaged := drop_damaged(source, folder, files):
        message = f"the cache held damaged files of {source}: {', '.join(damaged)}; the next try fetches them again"
        raise CheckpointError("LoadFailed", message)
    return folder


def _cause(error: Exception) -> BaseException:
    """The hub's client wraps most refusals in advice to check the connection."""
    return error if isinstance(error, HfHubHTTPError) else error.__cause__ or error


def stock_name(key: str, prefix: str) -> str:
    """A stored tensor's name in the stock causal model, whose base model is called `prefix`."""
    key = re.sub(r"^(model\.)?language_model\.(model\.)?", "", key).replace(".block_sparse_moe.", ".mlp.")
    return key if key.startswith((f"{prefix}.", "lm_head.", "score.")) else f"{prefix}.{key}"


def name_of(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def blocks_name(model: nn.Module) -> str:
    """The name of a stock model's list of blocks."""
    return next(name for name, module in model.named_modules() if isinstance(module, nn.ModuleList))


class Checkpoint:
    def __init__(self, name: str, revision: str = "main") -> None:
        self.name = name
        self.download: tuple[str, int, int] | None = None  # the shard on its way, its bytes so far, and its size
        self._intact: set[str] = set()  # shards
        self.folder = fetch(name, revision, [*DESCRIPTIONS, INDEX])
        self.is_local = Path(name).is_dir()
        self.config = self._read_config()
        self.commit = self._folder_digest() if self.is_local else self.folder.name

    def descriptions(self) -> dict[str, Path]:
        """The files that describe the model and its tokenizer."""
        paths = (path for pattern in DESCRIPTIONS for path in sorted(self.folder.glob(pattern)))
        return {path.name: path for path in paths if path.is_file()}

    def skeleton(self, dtype: torch.dtype, auto_class: Any = AutoModelForCausalLM, **options: Any) -> Any:
        """The stock model with its weights on the meta device, and its computed buffers, such as rope's, real."""
        config = deepcopy(self.config)
        vars(config).pop("quantization_config", None)
        with torch.device("meta"):
            model = auto_class.from_config(config, dtype=dtype, trust_remote_code=False, **options)
        for module in model.modules():
            computed = [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]
            for name in computed:
                setattr(module, name, torch.empty_like(getattr(module, name), device="cpu"))
            if computed:
                model._init_weights(module)
        return model.eval().requires_grad_(False)

    def has(self, module: str) -> bool:
        return any(name.startswith(f"{module}.") for name in self._locations)

    def tensors(self, module: str) -> dict[str, Tensor]:
        """The stored tensors under a module of the stock causal model, by their names inside it."""
        if module == "lm_head" and self.config.tie_word_embeddings and not self.has(module):
            module = name_of(self._outline, self._outline.get_input_embeddings())
        found = {}
        for name, (shard, key) in self._locations.items():
            if name.startswith(f"{module}."):
                with self._open(shard) as file:
                    found[name.removeprefix(f"{module}.")] = file.get_tensor(key)
        return found

    def fill(self, module: nn.Module, name: str, device: torch.device, stored: dict[str, Tensor] | None = None) -> None:
        """Gives a skeleton's module, `name` in the stock causal model, every weight that it still lacks."""
        stored = self.tensors(name) if stored is None else stored
        values = {}
        for key, blank in module.state_dict().items():
            if blank.is_meta:
                self.expect(f"{name}.{key}", stored.get(key), blank.shape)
                if stored[key].itemsize == 1:  # codes, which mean nothing without their scales
                    message = f"in {self.name}, {name}.{key} is quantized; only the blocks' linears may be"
                    raise CheckpointError("ModelUnsupported", message)
                values[key] = stored[key].to(device, blank.dtype, copy=True)
        module.load_state_dict(values, strict=False, assign=True)
        module.to(device)

    def expect(self, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
        if tensor is None:
            raise CheckpointError("ModelUnsupported", f"{self.name} has no tensor {name}")
        if tensor.shape != shape:
            found = f"{name} has shape {list(tensor.shape)}"
            raise CheckpointError("ModelUnsupported", f"in {self.name}, {found}, but the config says {list(shape)}")

    def _read_config(self) -> Any:
        try:
            family = json.loads((self.folder / "config.json").read_bytes()).get("model_type")
        except FileNotFoundError:
            raise CheckpointError("ModelNotFound", f"{self.name} has no config.json") from None
        except ValueError as error:
            raise CheckpointError("ModelUnsupported", f"the config.json of {self.name} is not JSON: {error}") from None
        if family not in FAMILIES:
            message = f"{self.name} is of the family {family!r}; the supported ones are {', '.join(FAMILIES)}"
            raise CheckpointError("ModelUnsupported", message)
        whole = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        config = whole.get_text_config()
        config.dtype = config.dtype or whole.dtype
        if hasattr(whole, "quantization_config"):
            config.quantization_config = whole.quantization_config
        return config

    def _folder_digest(self) -> str:
        """Stands in for a commit. It reads a little of each shard, so copies agree and retrained weights do not."""
        digest = hashlib.sha1((self.folder / "config.json").read_bytes(), usedforsecurity=False)
        for shard in sorted(self.folder.glob("*.safetensors")):
            size = shard.stat().st_size
            with shard.open("rb") as file:
                for part in range(256):
                    file.seek(size * part // 256)
                    digest.update(file.read(256))
        return digest.hexdigest()

    @cached_property
    def _outline(self) -> Any:
        return self.skeleton(torch.float32)

    @cached_property
    def _locations(self) -> dict[str, tuple[str, str]]:
        """Each tensor's shard and its key there, by its stock name."""
        if (self.folder / INDEX).exists():
            shards = json.loads((self.folder / INDEX).read_bytes())["weight_map"]
        else:
            with self._open(WEIGHTS) as file:
                shards = dict.fromkeys(file.keys(), WEIGHTS)
        return {stock_name(key, self._outline.base_model_prefix): (shard, key) for key, shard in shards.items()}

    def _download(self, shard: str) -> None:
        def note(done: int, size: int) -> None:
            self.download = shard, done, size

        try:
            download(self.name, self.folder, shard, note)
        except RemoteEntryNotFoundError:
            pass  # opening it says so
        except GatedRepoError:
            message = f"{self.name} is gated: accept its terms and give a hub token"
            raise CheckpointError("ModelGated", message) from None
        except Exception as error:  # of the disk, of HTTP or of Xet
            raise CheckpointError("LoadFailed", f"cannot fetch {shard} of {self.name}: {_cause(error)}") from error
        finally:
            self.download = None

    def _open(self, shard: str) -> Any:
        path = self.folder / shard
        if not path.exists() and not self.is_local:
            self._download(shard)
        try:
            if not self.is_local and shard not in self._intact and not is_intact(path):
                raise SafetensorError("its SHA-256 is not the hub's")
            self._intact.add(shard)
            return safe_open(path, "pt")
        except FileNotFoundError:
            message = f"{self.name} has no {shard}; only safetensors weights are read, never pickled ones"
            raise CheckpointError("ModelUnsupported", message) from None
        except SafetensorError as error:
            if not self.is_local:  # a damaged download: the next try fetches it again
                path.resolve().unlink(missing_ok=True)
                self._intact.discard(shard)
            raise CheckpointError("LoadFailed", f"{shard} of {self.name} is damaged: {error}") from None
