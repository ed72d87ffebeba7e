"""`mixfleet probe`: finds and times cards and links, and writes a fleet file."""
