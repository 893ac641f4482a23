"""What `rankbook check` runs on each machine: plain torch.distributed ranks, with no lab."""
