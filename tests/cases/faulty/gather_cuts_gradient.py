# world_size: 2
# expect: suspect
# run: audit
# outcome: match
# says: gradient
# ranks: any
# cause: all_gather returns the keys without their graph, so the contrastive loss trains only the query side.
# plain torch: no error; the replicas agree on a wrong gradient. With 1 rank the gather cuts the graph as well.


torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 4))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
pairs = torch.randn(8, 2, 6).chunk(world_size)[rank]
labels = torch.arange(8).chunk(world_size)[rank]
for step in range(3):
    queries, keys = (side.contiguous() for side in model(pairs).unbind(1))
    everyone = [torch.empty_like(keys) for _ in range(world_size)]
    dist.all_gather(everyone, keys)  # here
    torch.nn.functional.cross_entropy(queries @ torch.cat(everyone).T, labels).backward()
    opt.step()
    opt.zero_grad()
result = model.module.weight.detach()
