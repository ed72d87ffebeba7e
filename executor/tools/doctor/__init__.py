"""Checks a card's kernels and times the decoder on it, with random weights.

Except for `doctor.py` and `links.py`, it needs only torch, Triton, safetensors, transformers and
NumPy, which may be all that a borrowed GPU machine has.
"""
