"""What only the audit's own runs do: they take the ranks' values, and switch noise off."""
