"""The private state of DDP, FSDP and pipeline models."""
