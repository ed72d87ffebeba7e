"""Loads one rank's slice of a checkpoint."""
