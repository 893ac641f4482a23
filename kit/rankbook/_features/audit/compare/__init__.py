"""Compares the ranks' logs with those of the reference run, and names the cause."""
