"""mixfleet's own engine: a driver for each replica, and a worker process for each card."""
