"""Two epochs of a linear model under Lightning. With `hang`, only rank 0 saves the checkpoint."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader, TensorDataset

numbers = []


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(8, 1)

    def training_step(self, batch, _):
        loss = (self.net(batch[0]) - batch[1]).pow(2).mean()
        self.log("loss", loss, sync_dist=True)
        numbers.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    lightning.seed_everything(0)
    loader = DataLoader(TensorDataset(torch.randn(24, 8), torch.randn(24, 1)), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Regression(), loader)
    if trainer.is_global_zero or "hang" not in sys.argv:
        trainer.save_checkpoint(f"{sys.argv[1]}/last.ckpt")  # The hang.
    print("numbers", numbers)
