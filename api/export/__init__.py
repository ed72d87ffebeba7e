"""Writes a plan as the files that run it under other tooling."""
