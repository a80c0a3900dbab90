"""Trains a small GPT-2 on the characters of a text, with the settings of nanoGPT's run for a CPU.

Prints the loss of the whole validation file, in rows that do not overlap.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import machine

_LAYERS, _HEADS, _WIDTH, _ROWS, _LENGTH = 4, 4, 128, 12, 64
_RATE, _LAST_RATE, _WARM_UP = 1e-3, 1e-4, 100


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first_norm, self.second_norm = (nn.LayerNorm(_WIDTH, bias=False) for _ in range(2))
        self.projections, self.output = nn.Linear(_WIDTH, 3 * _WIDTH, False), nn.Linear(_WIDTH, _WIDTH, False)
        self.up, self.down = nn.Linear(_WIDTH, 4 * _WIDTH, False), nn.Linear(4 * _WIDTH, _WIDTH, False)
        for each in (self.projections, self.up):
            nn.init.normal_(each.weight, std=0.02)
        for each in (self.output, self.down):
            nn.init.normal_(each.weight, std=0.02 / math.sqrt(2 * _LAYERS))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.projections(self.first_norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2], is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.second_norm(x))))


class _Model(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(characters, _WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(_LENGTH, _WIDTH))
        self.stack = nn.Sequential(*(_Block() for _ in range(_LAYERS)), nn.LayerNorm(_WIDTH, bias=False))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The mean loss of all but the first character of each row."""
        states = self.stack(nn.functional.embedding(rows[:, :-1], self.table) + self.positions)
        return nn.functional.cross_entropy((states @ self.table.T).flatten(0, 1), rows[:, 1:].flatten())


def _rate(step: int, steps: int) -> float:
    if step < _WARM_UP:
        return _RATE * (step + 1) / (_WARM_UP + 1)
    cosine = math.cos(math.pi * (step - _WARM_UP) / (steps - _WARM_UP))
    return _LAST_RATE + (_RATE - _LAST_RATE) * (1 + cosine) / 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs=2, help="for training and validation")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--model_file", type=Path, required=True)
    flags = parser.parse_args()
    torch.set_num_threads(machine.cores())
    torch.manual_seed(flags.seed)
    texts = [each.read_text("utf-8") for each in flags.files]
    numbers = {character: i for i, character in enumerate(sorted(set("".join(texts))))}
    train, validation = (torch.tensor([numbers[each] for each in text]) for text in texts)

    model = _Model(len(numbers))
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == dimensions], "weight_decay": decay}
        for dimensions, decay in ((1, 0.0), (2, 0.1))
    ]
    optimizer, windows = (
        torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True),
        train.unfold(0, _LENGTH + 1, 1),
    )
    for step in range(flags.steps):
        for group in optimizer.param_groups:
            group["lr"] = _rate(step, flags.steps)
        model(windows[torch.randint(len(windows), (_ROWS,))]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, flags.model_file)
    with torch.no_grad():
        rows = validation.unfold(0, _LENGTH + 1, _LENGTH)
        loss = sum(model(each).item() * len(each) for each in rows.split(_ROWS)) / len(rows)
    print(json.dumps({"validation": {"loss": loss}}))


if __name__ == "__main__":
    main()
