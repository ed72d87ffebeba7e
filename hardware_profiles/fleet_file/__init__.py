"""Reads, writes and edits the YAML file that describes a fleet."""
