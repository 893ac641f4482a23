"""Every use of a private name of torch or ipykernel, and every patch."""
