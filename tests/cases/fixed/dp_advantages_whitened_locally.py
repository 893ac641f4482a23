# world_size: 2
# expect: ok
# run: audit

import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
policy = nn.parallel.DistributedDataParallel(nn.Linear(4, 3))
opt = torch.optim.SGD(policy.parameters(), lr=0.1)
for step in range(3):
    states, actions, rewards = torch.randn(12, 4), torch.randint(3, (12,)), torch.randn(12)
    mine = torch.arange(12).chunk(world_size)[rank]
    advantages = ((rewards - rewards.mean()) / rewards.std())[mine]
    (F.cross_entropy(policy(states[mine]), actions[mine], reduction="none") * advantages).mean().backward()
    opt.step()
    opt.zero_grad()
