# world_size: 2
# expect: parity
# run: audit
# says: exactly 2 times too large
# ranks: any
# cause: An expert gets the tokens of all ranks, and its gradient is not divided as the router's is.

from torch import nn
from torch.distributed.nn.functional import all_to_all_single

torch.manual_seed(0)
router = nn.Linear(4, 4)
experts = nn.ModuleList([nn.Linear(4, 4) for _ in range(4)][rank * 4 // world_size : (rank + 1) * 4 // world_size])
opt = torch.optim.SGD([*router.parameters(), *experts.parameters()], lr=0.1)
for step in range(3):
    x = torch.randn(6, 4, 4).chunk(world_size)[rank]
    sent = x.transpose(0, 1).contiguous()
    mine = all_to_all_single(torch.empty_like(sent), sent).unflatten(0, (world_size, -1))
    done = torch.stack([expert(mine[:, n]) for n, expert in enumerate(experts)], 1).flatten(0, 1)
    back = all_to_all_single(torch.empty_like(done), done).transpose(0, 1)
    (back * router(x).softmax(-1)).square().mean().backward()
    for p in router.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world_size
    opt.step()
    opt.zero_grad()
