"""Trains a model of Llama 3's shape with FSDP2, as torchrun would run it on GPUs."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SHAPES = {"8": (4096, 14336, 32, 32), "70": (8192, 28672, 80, 64)}
width, inner, layers, heads = SHAPES[sys.argv[1]]
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=width,
    intermediate_size=inner,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=8,
    use_cache=False,
)

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (dist.get_world_size(),), mesh_dim_names=("dp",))
with torch.device("meta"):
    model = LlamaForCausalLM(config)
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for part in [*model.model.layers, model]:
    fully_shard(part, mesh=mesh, mp_policy=policy)
model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters())
for step in range(1000):
    tokens = torch.randint(config.vocab_size, (1, 4096), device="cuda")
    optimizer.zero_grad()
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
