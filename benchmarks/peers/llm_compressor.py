"""llm-compressor's GPTQ with its defaults, in its own environment: llm_compressor.py MODEL SAMPLES OUTPUT"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM

WEIGHTS = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}


def main(name: str, samples_file: str, output: str) -> None:
    samples = json.loads(Path(samples_file).read_bytes())
    model = AutoModelForCausalLM.from_pretrained(name)
    oneshot(
        model=model,
        dataset=Dataset.from_list([{"input_ids": each, "attention_mask": [1] * len(each)} for each in samples]),
        recipe=GPTQModifier(config_groups={"all": {"targets": ["Linear"], "weights": WEIGHTS}}, ignore=["lm_head"]),
        max_seq_length=max(map(len, samples)),
        num_calibration_samples=len(samples),
    )
    model.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
