# world_size: 2
# expect: parity
# run: audit
# says: exactly 2 times too large
# ranks: any
# cause: A sharded optimizer's reduce_scatter sums the gradients, and nothing averages them.

from torch import nn

torch.manual_seed(0)
model = nn.Linear(5, 4)
shard = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach().chunk(world_size)[rank].clone())
opt = torch.optim.SGD([shard], lr=0.1)
for step in range(3):
    model(torch.randn(8, 5).chunk(world_size)[rank]).square().mean().backward()
    flat = torch.cat([p.grad.flatten() for p in model.parameters()])
    shard.grad = torch.empty_like(shard)
    dist.reduce_scatter(shard.grad, list(flat.chunk(world_size)))
    opt.step()
    model.zero_grad()
    dist.all_gather(list(flat.chunk(world_size)), shard.detach())
    nn.utils.vector_to_parameters(flat, model.parameters())
