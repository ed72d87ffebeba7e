"""Triton kernels for NVIDIA cards of compute capability 7.5 and up.

A model's dimensions are compile-time constants, and whatever changes from step to step is kept from
being specialised on. So a worker compiles while it starts, and never while it serves.
"""
