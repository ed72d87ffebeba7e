"""The plan: its data, its JSON file, and a check that shares nothing with the solver."""
