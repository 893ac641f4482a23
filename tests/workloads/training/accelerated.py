"""A few steps of a tiny GPT-2 under Accelerate, with gradient accumulation.

With `hang`, only rank 0 gathers the last loss.
"""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel


def train(accelerator):
    assert accelerator.num_processes == 2
    set_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    loader = DataLoader(torch.randint(50, (24, 8)), batch_size=2, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    numbers = []
    for tokens in loader:
        with accelerator.accumulate(model):
            loss = model(tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        numbers += accelerator.gather(loss.detach()).tolist()
    if accelerator.is_main_process or "hang" not in sys.argv:
        numbers += accelerator.gather(loss.detach()).tolist()  # The hang.
    print("numbers", numbers)


if __name__ == "__main__":
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    train(accelerator)
    # Under torchrun, a DDP model that outlives its gloo group can deadlock when it is freed.
    accelerator.free_memory()
    if "hang" not in sys.argv:
        accelerator.end_training()
