"""Writes a vLLM plan as Kubernetes manifests. `manifests.py` is the entry point."""
