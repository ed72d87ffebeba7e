"""The fast path of CPUs: a few C++ kernels, compiled for the card on first use."""
