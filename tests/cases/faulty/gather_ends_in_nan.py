# world_size: 2
# expect: suspect
# run: audit result
# outcome: match
# says: NaN
# ranks: any
# cause: The last class has no samples, so its score is 0 / 0 when it is gathered.

hits, counts = torch.tensor([3.0, 2.0, 0.0]), torch.tensor([4.0, 4.0, 0.0])
scores = hits / counts
everyone = [torch.empty(3) for _ in range(world_size)]
dist.all_gather(everyone, scores)
result = torch.stack(everyone).mean(0)
