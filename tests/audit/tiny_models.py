"""Small models with the operations of the two that the audit is measured on."""

import torch
from torch import nn
from torch.nn import functional


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(64, 32), nn.LayerNorm(32)
        self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 2048)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.up(x).tanh().unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        logits = self.down(self.norm(x + mixed.transpose(1, 2).flatten(2)))
        return functional.cross_entropy(logits.float().flatten(0, 1), tokens.roll(1).flatten())


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.norm, self.head = nn.BatchNorm2d(16), nn.Linear(16, 10)

    def forward(self, images):
        x = self.norm(self.second(functional.max_pool2d(self.first(images).relu(), 2)))
        logits = self.head(functional.dropout(x.relu().mean((2, 3)), 0.1))
        return functional.cross_entropy(logits, torch.arange(len(images), device=images.device))


def build(kind, device="cpu"):
    if kind == "gpt":
        model, batch = Language().to(device), torch.randint(64, (4, 16))
        return model, batch.to(device), torch.optim.AdamW(model.parameters())
    model, batch = Image().to(device), torch.randn(6, 3, 18, 18)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)
    return model, batch.to(device), optimizer


def train(model, batch, optimizer, steps=1, autocast=False):
    for _ in range(steps):
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
            loss = model(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss.item()
