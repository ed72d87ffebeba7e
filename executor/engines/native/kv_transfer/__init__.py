"""Moves a prompt's KV cache from a prefill replica to a decode replica."""
