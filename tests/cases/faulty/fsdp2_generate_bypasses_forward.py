# world_size: 2
# expect: error
# says: register_fsdp_forward_method|unshard|not gathered|bypass
# ranks: 0,1
# cause: generate() is not forward(), so FSDP never gathers the root's weights and they are still DTensors.
# plain torch: raises 'got mixed torch.Tensor and DTensor' in the embedding.

from torch import nn
from torch.distributed.fsdp import fully_shard

class Talker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(16, 8), nn.Linear(8, 8), nn.Linear(8, 16)
    def logits(self, tokens):
        return self.head(self.block(self.embed(tokens)))  # here
    def forward(self, tokens):
        return self.logits(tokens).logsumexp(-1).mean()
    @torch.no_grad()
    def generate(self, tokens, steps):
        for _ in range(steps):
            tokens = torch.cat([tokens, self.logits(tokens)[:, -1:].argmax(-1)], 1)  # here
        return tokens

torch.manual_seed(0)
model = Talker()
fully_shard(model.block)
fully_shard(model)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(2):
    answers = model.generate(torch.full((2, 3), rank), steps=4)  # here
    model(answers).backward()
    opt.step()
    opt.zero_grad()
