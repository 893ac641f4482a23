"""A tiny GPT-2 under Hugging Face's Trainer. With `hang`, only rank 0 evaluates."""

import sys

import torch
import torch.distributed as dist
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def main():
    arguments = TrainingArguments(
        sys.argv[1],
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    assert arguments.world_size == 2
    set_seed(0)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (16, 8))]
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    numbers = [trainer.train().training_loss]
    if trainer.is_world_process_zero() or "hang" not in sys.argv:
        numbers.append(trainer.evaluate()["eval_loss"])  # The hang.
    print("numbers", numbers)
    trainer.accelerator.free_memory()


if __name__ == "__main__":
    main()
    if "hang" not in sys.argv:
        dist.barrier()
        dist.destroy_process_group()
