"""The audit's own runs, in a sandbox: which are made, and what each is given."""
