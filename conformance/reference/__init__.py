"""vLLM's CUDA wheel, run on a CPU: its own code decides, and only the card is imitated."""
