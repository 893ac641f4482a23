# world_size: 4
# expect: parity
# run: audit result
# says: result
# ranks: any
# cause: Ten samples are shared unevenly, and the ranks' means are averaged.

torch.manual_seed(0)
errors = torch.rand(10)[rank::world_size]
result = errors.mean()
dist.all_reduce(result)
result /= world_size
