"""What every package needs: errors, units, and reading and writing the user's files."""
