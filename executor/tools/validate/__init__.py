"""`mixfleet validate`: compares a plan's answers with the unquantized model's."""
