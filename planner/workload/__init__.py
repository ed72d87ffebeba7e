"""The traffic that a plan is for: lengths, latency targets, traces and prompts."""
