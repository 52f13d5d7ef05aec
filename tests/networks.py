"""One small network of each kind, with an input of five rows."""

import torch
from torch import nn

from tests.problems import mlp


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell(2, 3, batch_first=True), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.cell(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.block = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.1, batch_first=True)
        self.head = nn.Linear(4, 1)

    def forward(self, tokens, padding):
        return self.head(self.block(self.embedding(tokens), src_key_padding_mask=padding)[:, 0])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict(
            {"first": nn.ModuleList([nn.Linear(3, 3)]), "second": nn.Sequential(nn.Linear(3, 3))}
        )
        self.blocks["second"][0].weight = self.blocks["first"][0].weight

    def forward(self, x):
        return self.blocks["second"](self.blocks["first"][0](x).tanh())


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Bilinear(2, 3, 1)

    def forward(self, left, right):
        return self.mix(left, right)


def convolutional():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 2, 2),
        nn.GroupNorm(1, 2),
        nn.Flatten(),
        nn.Linear(18, 2),
    )


def tokens_and_padding():
    padding = torch.zeros(5, 3, dtype=torch.bool)
    padding[::2, -1] = True
    return {"tokens": torch.randint(7, (5, 3)), "padding": padding}


NETWORKS = {
    "dense": lambda: (mlp(3, 5, 2), torch.randn(5, 3)),
    "convolutional": lambda: (convolutional(), torch.randn(5, 2, 6, 6)),
    "lstm": lambda: (Recurrent(nn.LSTM), torch.randn(5, 4, 2)),
    "gru": lambda: (Recurrent(nn.GRU), torch.randn(5, 4, 2)),
    "transformer": lambda: (Transformer(), tokens_and_padding()),
    "tied": lambda: (Tied(), torch.randn(5, 3)),
    "two inputs": lambda: (TwoInputs(), (torch.randn(5, 2), torch.randn(5, 3))),
}
