# world_size: 4
# expect: hang
# ranks: 1
# cause: Rank 1 skips a subgroup's gather. Only the root waits there, so it looks like the odd one.
# not on nccl: A stream holds rank 2 in the gather too.

trio = dist.new_group([0, 1, 2])
x = torch.ones(2, device=device)
if rank in (0, 2):
    dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None, 0, trio)  # here
dist.all_reduce(x)  # here
