"""One module for each subcommand. They import the rest of mixfleet only when run."""
