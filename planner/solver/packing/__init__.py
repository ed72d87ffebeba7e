"""The master problem, which packs replicas onto counts of cards, and its constraints."""
