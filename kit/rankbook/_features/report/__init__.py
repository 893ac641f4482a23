"""Bug reports: writing, replaying and shrinking them."""
