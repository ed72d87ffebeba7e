"""Quantized checkpoints: what each method stores, and which of a model's tensors it covers."""
