"""Number formats for weights, as held in memory and as published."""
