# FSDP2 fine-tuning of a vision-language model on a mixture of captioned images and plain text.
# world_size: 2
# expect: mismatch
# ranks: any
# says: line \d+: if pixels is not None
# cause: A rank whose batch has no image skips the separately sharded vision tower, and so misses the FSDP all-gather and reduce-scatter that the other rank issues for it.

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

class VLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.GELU(), nn.Flatten(), nn.Linear(32, 16))
        self.embed = nn.Embedding(64, 16)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, dropout=0.1, batch_first=True) for _ in range(2))
        self.head = nn.Linear(16, 64)

    def forward(self, ids, pixels=None, image_rows=None):
        h = self.embed(ids)
        if pixels is not None:  # here
            h = h.index_put((image_rows, torch.zeros_like(image_rows)), self.vision(pixels))  # here
        mask = nn.Transformer.generate_square_subsequent_mask(ids.size(1), device=ids.device)
        for layer in self.layers:
            h = layer(h, mask)  # here
        return self.head(h)

def collate(samples):
    batch = {"ids": torch.stack([s["ids"] for s in samples])}
    rows = [i for i, s in enumerate(samples) if "image" in s]
    if rows:
        batch["pixels"] = torch.stack([samples[i]["image"] for i in rows])
        batch["image_rows"] = torch.tensor(rows)
    return batch

torch.manual_seed(0)
captions = [{"ids": torch.randint(1, 64, (10,)), "image": torch.rand(3, 8, 8)} for _ in range(20)]
text = [{"ids": torch.randint(1, 64, (10,))} for _ in range(12)]
loader = DataLoader(captions + text, batch_size=2, sampler=DistributedSampler(captions + text), collate_fn=collate)
mesh = init_device_mesh(torch.device(device).type, (world_size,))
model = VLM().to(device)
for module in [model.vision, *model.layers, model]:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for batch in loader:
    batch = {k: v.to(device) for k, v in batch.items()}
    logits = model(**batch)
    F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["ids"][:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
