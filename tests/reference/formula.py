"""Numbers that Python and Rust can both compute, so that no weights or inputs need storing.

`tests/support/formula.rs` is the other half.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch


def words(name: str, count: int) -> np.ndarray:
    """Pseudo-random 32-bit words: MurmurHash3's finaliser on the name's FNV-1a plus the index."""
    seed = 0x811C9DC5
    for byte in name.encode():
        seed = ((seed ^ byte) * 0x01000193) & 0xFFFFFFFF
    x = np.arange(count, dtype=np.uint32) * np.uint32(0x9E3779B9) + np.uint32(seed)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def noise(name: str, *shape: int) -> torch.Tensor:
    """Uniform from -1 to 1."""
    values = (words(name, math.prod(shape)) >> 8).astype(np.float32) / 2**23 - 1
    return torch.from_numpy(values).reshape(shape)


def integers(name: str, limit: int, *shape: int) -> torch.Tensor:
    """Uniform from 0 to below `limit`."""
    values = words(name, math.prod(shape)) % limit
    return torch.from_numpy(values.astype(np.int64)).reshape(shape)


def fill(tensors: Mapping[str, torch.Tensor]) -> None:
    """Gives every weight and running statistic a value from its key, none of them neutral."""
    for key, tensor in tensors.items():
        if not tensor.is_floating_point():
            continue
        values = noise(key, *tensor.shape)
        if tensor.dim() > 1:
            values = values * math.sqrt(3 / tensor[0].numel())
        elif key.endswith("running_var"):
            values = 1 + values / 4
        elif key.endswith("bias") and "denselayer" in key:
            # With ReLUs at their kink, noise of 1e-6 moves a DenseNet's gradients by over 1%.
            values = 1 + values / 8
        elif key.endswith(("bias", "running_mean")):
            values = values / 8
        elif key.endswith(("bn2.weight", "bn3.weight")):
            # With strong residual branches, a deep net's f32 gradients are 8% from its f64 ones.
            values = 0.1 + values / 32
        else:
            values = 0.75 + values / 4
        tensor.copy_(values)


def sample(tensor: torch.Tensor) -> list[float]:
    """All of a small tensor, and 64 values from all over a large one."""
    flat = tensor.detach().flatten()
    if len(flat) > 64:
        flat = flat[integers("places", len(flat), 64)]
    values: list[float] = flat.tolist()
    return values
