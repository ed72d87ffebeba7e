"""Speculative decoding: proposes draft tokens, from n-grams or a small model."""
