"""Calibrated quantization: GPTQ, a block at a time, into a compressed-tensors checkpoint."""
