"""DDP over a DataLoader with worker processes, for two epochs."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.randn(4) + index / 32, torch.tensor([index / 32])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler = DistributedSampler(Noisy())
    loader = DataLoader(sampler.dataset, batch_size=4, sampler=sampler, num_workers=2)
    numbers = []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            optimizer.step()
            numbers.append(loss.item())
    print("numbers", numbers)
    dist.destroy_process_group()
