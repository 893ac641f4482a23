# world_size: 4
# expect: ok

trio = dist.new_group([0, 1, 2])
x = torch.ones(2, device=device)
if rank in (0, 1, 2):
    dist.gather(x, [x.clone() for _ in range(3)] if rank == 0 else None, 0, trio)
dist.all_reduce(x)
