"""`mixfleet tune-draft`: trains a draft model on the served model's answers."""
