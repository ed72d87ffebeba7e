"""Runs each replica as a `vllm serve`, and talks to it over HTTP."""
