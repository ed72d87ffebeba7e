"""Several models on one fleet: their options, the division of the cards, and their plan."""
