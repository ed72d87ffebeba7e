"""Runs each replica as a `vllm serve`, and talks to it over HTTP."""

KEY_VARIABLE = "VLLM_API_KEY"  # here, so that the command line can read it without a client
