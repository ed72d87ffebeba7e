"""`mixfleet estimate`: the speed and memory of one uniform TP x PP replica."""
