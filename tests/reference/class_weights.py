"""PyTorch's losses and weights over three steps of a tiny classifier with class weights."""

from typing import Any

import torch
from torch.nn.functional import cross_entropy

WEIGHTS = torch.tensor([0.5, 3.0, 1.0, 0.1])
LABELS = torch.tensor([1, 1, 0, 3, 2, 3])
# The first four pictures mix among themselves, and so do the last two.
OTHERS = LABELS[[3, 2, 1, 0, 5, 4]]
PIXELS = (torch.arange(18) * 53 % 256).view(6, 3)


def train(smoothing: float, share: float) -> dict[str, Any]:
    matrix = ((torch.arange(12) * 5 % 7 - 3) / 8).view(3, 4).requires_grad_()
    losses = []
    for _ in range(3):
        logits = (PIXELS / 255 - 0.5) / 0.25 @ matrix
        own, other = (
            cross_entropy(logits, y, WEIGHTS, label_smoothing=smoothing) for y in (LABELS, OTHERS)
        )
        loss = own.lerp(other, share)
        matrix.data -= 0.5 * torch.autograd.grad(loss, matrix)[0]
        losses.append(loss.item())
    return {
        "smoothing": smoothing,
        "share": share,
        "losses": losses,
        "matrix": matrix.flatten().tolist(),
    }


def references() -> dict[str, Any]:
    return {
        f"{smoothing} {share}": train(smoothing, share)
        for smoothing in (0.0, 0.1)
        for share in (0.0, 0.3)
    }
