"""Writes a bfloat16 SmolLM2 checkpoint as a float32 GGUF file. Run as `write_gguf FOLDER FILE`, with gguf installed."""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors


def add_shape(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary, special = tokenizer["model"]["vocab"], {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: dict) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    # transformers rotates the two halves of a head, and ggml rotates neighbours.
    interleaved = np.arange(head_size(config)).reshape(2, -1).T.ravel()
    for name, tensor in sorted(safetensors.deserialize((folder / "model.safetensors").read_bytes())):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{name} is {tensor['dtype']}, not BF16")
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        weight = bits.view(np.float32).reshape(tensor["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.reshape(-1, head_size(config), config["hidden_size"])[:, interleaved].reshape(weight.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), np.ascontiguousarray(weight))


def head_size(config: dict) -> int:
    return config["hidden_size"] // config["num_attention_heads"]


def main(folder: Path, file: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(file, "llama")
    add_shape(writer, config)
    add_tokenizer(writer, folder)
    add_weights(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
