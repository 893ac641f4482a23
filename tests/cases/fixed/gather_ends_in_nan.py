# world_size: 2
# expect: ok
# run: audit result

hits, counts = torch.tensor([3.0, 2.0, 0.0]), torch.tensor([4.0, 4.0, 0.0])
scores = hits / counts.clamp(min=1)
everyone = [torch.empty(3) for _ in range(world_size)]
dist.all_gather(everyone, scores)
result = torch.stack(everyone).mean(0)
