"""Writes TrafficNet checkpoints with `torch.save`, in the layouts that training scripts use.

Each tensor is one value expanded to its shape, which keeps the files small: the position of its
key among the sorted keys, plus one, over 64. The head's weight instead counts up from zero, and is
stored transposed.

python tests/reference/checkpoints.py
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[2] / "benches"))

from models import TrafficNet

DIRECTORY = Path(__file__).with_name("checkpoints")


def create_state_dict(prefix: str = "") -> dict[str, torch.Tensor]:
    tensors = TrafficNet(1, 2, 32).state_dict()
    keys = sorted(key for key, tensor in tensors.items() if tensor.is_floating_point())
    for index, key in enumerate(keys):
        tensors[key] = torch.tensor((index + 1) / 64).expand(tensors[key].shape)
    tensors["head.weight"] = torch.arange(256).half().reshape(2, 128).T.contiguous().T
    return {prefix + key: tensor for key, tensor in tensors.items()}


def write_checkpoints() -> None:
    optimizer = {"state": {0: {"exp_avg": torch.ones(3), "step": torch.tensor(5)}}}
    stale = {"head.bias": torch.zeros(2)}
    checkpoints = {
        "plain": create_state_dict(),
        "lightning": {"state_dict": create_state_dict("model."), "optimizer_states": [optimizer]},
        "ddp": {
            "model": create_state_dict("module._orig_mod."),
            "optimizer": optimizer,
            "args": argparse.Namespace(lr=0.1),
        },
        "ema": {"state_dict": stale, "state_dict_ema": create_state_dict()},
        "empty": {"epoch": 3},
    }
    DIRECTORY.mkdir(exist_ok=True)
    for name, checkpoint in checkpoints.items():
        torch.save(checkpoint, DIRECTORY / f"{name}.pth")
    torch.save(create_state_dict(), DIRECTORY / "legacy.pth", _use_new_zipfile_serialization=False)


if __name__ == "__main__":
    write_checkpoints()
