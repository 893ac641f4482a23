"""rankbook run -n 2 --audit trainer_dynamic_padding.py [bug]

A Trainer run with default dropout, in which each batch is padded to its own longest row.
With `bug`, each rank divides its loss by its own token count.
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


set_seed(0)
data = [{"input_ids": torch.randint(1, 100, (int(n),))} for n in torch.randint(4, 30, (64,))]
config = GPT2Config(
    vocab_size=100, n_positions=32, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1
)
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=4,
    max_steps=4,
    learning_rate=1e-3,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
    average_tokens_across_devices="bug" not in sys.argv,
)
Trainer(GPT2LMHeadModel(config), arguments, train_dataset=data, data_collator=collate).train()
