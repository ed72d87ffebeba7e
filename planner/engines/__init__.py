"""What each serving engine can run. The rest of mixfleet asks here, and never tests a name."""
