# world_size: 2
# expect: parity
# run: audit
# says: buffer
# ranks: any
# cause: A running centre is updated from each rank's own samples.

from torch import nn

class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x):
        mean = x.mean(0)
        out = super().forward(x - self.centre)
        self.centre = self.centre.lerp(mean, 0.1)
        return out

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(Centred())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    model(torch.randn(8, 4).chunk(world_size)[rank]).square().mean().backward()
    opt.step()
    opt.zero_grad()
