"""The process that runs one rank on one card."""
