"""Explains a plan: its bottlenecks, what a change would gain, and why there is none."""
