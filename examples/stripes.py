"""A small classifier that tells in which direction an image's stripes run, and its data."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DIRECTIONS, SIZE, BATCH = 4, 16, 32


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(1, 16, 5), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        )
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(32, DIRECTIONS))

    def forward(self, image: Tensor) -> Tensor:
        return self.head(self.features(image).mean([2, 3]))


def stripes(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images, and the direction in which the stripes of each run."""
    labels = torch.randint(DIRECTIONS, (count,))
    angle = (labels * math.pi / DIRECTIONS).view(-1, 1, 1, 1)
    along = torch.arange(SIZE) * angle.cos() + torch.arange(SIZE).view(-1, 1) * angle.sin()
    waves = (along + torch.rand_like(angle) * math.tau).sin()
    return waves + torch.randn_like(waves), labels


def train_epoch(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    model.train()
    for _ in range(32):
        images, labels = stripes(BATCH)
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    model.eval()


def trained() -> Classifier:
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(3):
        train_epoch(model, optimizer)
    return model
