"""A user's script, with one planted problem for each first argument."""

import sys
import time

import torch
from torch import nn

PROBLEM, STEPS, DEVICE = sys.argv[1], int(sys.argv[2]), sys.argv[3]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4 * STEPS

    def __getitem__(self, index):
        time.sleep(0.02 if PROBLEM == "loader" else 0)
        return torch.full((32,), torch.rand(3).sum().item())  # a read that no GPU would notice


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 64), nn.Linear(64, 8)

    def forward(self, x):
        return self.second(self.first(x).relu())


def train(batch):
    loss = model(batch.to(DEVICE)).square().mean()
    loss.backward()
    return loss


model = Net().to(DEVICE)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
if PROBLEM == "profiler":
    torch.profiler.profile().start()
batches = iter(torch.utils.data.DataLoader(Samples(), 2))
for _ in range(STEPS):
    if PROBLEM == "callback":  # with a closure, as in Lightning
        optimizer.step(lambda: [train(next(batches)), train(next(batches)), time.sleep(0.05)])
    else:
        losses = [train(next(batches)) for _ in range(2)]
        optimizer.step()
        print(losses[0].item(), torch.ones(2).sum().item())
    optimizer.zero_grad()
    torch.save(model.state_dict(), "model.pt")
