# world_size: 4
# expect: ok
# run: audit result

torch.manual_seed(0)
errors = torch.rand(10)[rank::world_size]
result = errors.sum()
dist.all_reduce(result)
result /= 10
