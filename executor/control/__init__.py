"""Keeps replicas running, and puts each request on one, whatever their engine."""
