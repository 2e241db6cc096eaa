"""100 steps of timm's, PyTorch's and optax's optimisers on a bowl whose centre keeps moving."""

import math
from collections.abc import Callable
from typing import Any

import optax
import torch
from formula import noise
from timm.optim import SGDW, AdaBelief

STEPS = 100
RECORDED = (1, 6, 100)
DECAY = 0.1
SHAPES = {"matrix": (3, 4), "vector": (5,)}

Trajectory = dict[int, list[float]]


def rate(step: int) -> float:
    return 0.02 * (1.1 + math.cos(step / 7))


def gradient(name: str, weight: torch.Tensor, step: int) -> torch.Tensor:
    return weight - noise(f"{name} centre {step}", *weight.shape)


def with_torch(make: Callable[[list[dict[str, Any]]], torch.optim.Optimizer]) -> Trajectory:
    weights = {name: noise(name, *shape) for name, shape in SHAPES.items()}
    optimizer = make(
        [{"params": [w], "weight_decay": DECAY * (w.dim() > 1)} for w in weights.values()]
    )
    trajectory = {}
    for step in range(1, STEPS + 1):
        for name, weight in weights.items():
            weight.grad = gradient(name, weight, step)
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        optimizer.step()
        trajectory[step] = torch.cat([w.flatten() for w in weights.values()]).tolist()
    return trajectory


def with_optax() -> Trajectory:
    weights = {name: noise(name, *shape) for name, shape in SHAPES.items()}
    optimizer = optax.adabelief(1.0, nesterov=True)
    state = optimizer.init({name: w.numpy() for name, w in weights.items()})
    trajectory = {}
    for step in range(1, STEPS + 1):
        gradients = {name: gradient(name, w, step).numpy() for name, w in weights.items()}
        updates, state = optimizer.update(gradients, state)
        for name, weight in weights.items():
            weight *= 1 - rate(step) * DECAY * (weight.dim() > 1)
            weight += rate(step) * torch.tensor(updates[name].tolist())
        trajectory[step] = torch.cat([w.flatten() for w in weights.values()]).tolist()
    return trajectory


def references() -> dict[str, Trajectory]:
    trajectories = {
        "adabelief": with_torch(lambda groups: AdaBelief(groups, rectify=False)),
        "adabelief rectified": with_torch(lambda groups: AdaBelief(groups, rectify=True)),
        "adabelief-nesterov": with_optax(),
        "nesterov": with_torch(lambda groups: SGDW(groups, momentum=0.9, nesterov=True)),
        "adamw": with_torch(torch.optim.AdamW),
    }
    return {name: {step: t[step] for step in RECORDED} for name, t in trajectories.items()}
