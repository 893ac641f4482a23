"""A rank's memory: how much it holds, and how its tensors are laid out."""
