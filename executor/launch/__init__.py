"""Starts processes and finds cards, on this machine or on a Ray cluster."""
