"""The pricing step of column generation: finds pipelines that are worth their cards."""
