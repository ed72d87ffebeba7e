"""Chooses among the solver's candidates, by simulating them."""
