from torch.distributed.fsdp import fully_shard

for part in [*model, model]:
    fully_shard(part)
