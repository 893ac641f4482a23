"""Finds the statement that sent the ranks different ways."""
