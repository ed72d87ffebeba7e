"""What a stage would cost in time and memory, for every card, cut and batch size."""
