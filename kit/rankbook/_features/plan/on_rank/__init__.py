"""What runs in a plan's own processes."""
