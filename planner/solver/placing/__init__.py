"""Replicas on real cards: from the counts that were packed, or from the user's pins."""
