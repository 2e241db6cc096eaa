"""A model with a batch of random input, and its training step in each of PyTorch's modes."""

import argparse
from typing import Any

import timm
import torch
import transformer
from models import Gpt2, TrafficNet, UNet
from torch import Tensor
from torch.nn.functional import cross_entropy

# A graph replays the whole step, so that a slow host does not count against PyTorch.
MODES = {
    "eager-bf16": {"bf16"},
    "eager-checkpoint": {"bf16", "checkpoint"},
    "eager-f32": set(),
    "fastest": {"bf16", "compile", "graph"},
    "leanest": {"bf16", "compile", "graph", "checkpoint"},
    "cpu": {"cpu"},
}
GPT_DEPTHS = {"gpt2": 12, "distilgpt2": 6}
# Axes and channels.
UNETS = {"unet2d": (2, 3), "unet3d": (3, 1)}
MIB = 2**20


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    sizes = ("--image-size", "--patch-size", "--context")
    parser.add_argument(*sizes, dest="size", type=int, required=True)


def create(name: str, size: int) -> tuple[Any, list[int], int]:
    """The model, the shape of a sample, and the classes."""
    if name in GPT_DEPTHS:
        return Gpt2(50257, size, GPT_DEPTHS[name], 768, 12), [size], 50257
    if name == "transformer":
        return transformer.Transformer(), [size], transformer.TOKENS
    if name in UNETS:
        axes, channels = UNETS[name]
        return UNet(axes, channels, 2), [channels, *[size] * axes], 2
    if name == "trafficnet":
        return TrafficNet(1, 43, size), [1, size, size], 43
    sized = {"img_size": size} if name.startswith("vit") else {}
    return timm.create_model(name, **sized), [3, size, size], 1000


class Workload:
    """A step is forward, loss, backward and fused AdamW, on a batch that is on the device."""

    def __init__(self, args: argparse.Namespace, mode: str) -> None:
        self.name, self.flags = args.model, MODES[mode]
        self.device = "cpu" if "cpu" in self.flags else "cuda"
        with torch.device(self.device):
            self.model, self.sample, self.classes = create(args.model, args.size)
        layouts = {3: torch.channels_last, 4: torch.channels_last_3d}
        self.layout = layouts.get(len(self.sample)) if mode != "eager-f32" else None
        if self.layout:
            self.model.to(memory_format=self.layout)
        if mode == "leanest" and self.name.startswith("convnext"):
            # Here the compiler's own choice is both faster and leaner than checkpoints.
            torch._functorch.config.activation_memory_budget = 0.3
        elif "checkpoint" in self.flags:
            self.model.set_grad_checkpointing(True)
        parameters, capturable = self.model.parameters(), "graph" in self.flags
        self.optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True, capturable=capturable)
        self.forward = torch.compile(self.loss) if "compile" in self.flags else self.loss
        self.draw(args.batch_size)

    def draw(self, batch: int) -> None:
        shape = [batch, *self.sample]
        with torch.device(self.device):
            if len(shape) == 2:
                self.x = torch.randint(self.classes, shape)
                self.y = torch.randint(self.classes, shape).flatten()
            else:
                layout = self.layout or torch.contiguous_format
                self.x = torch.randn(shape).contiguous(memory_format=layout)
                self.y = torch.randint(self.classes, [batch, *shape[2:] * (self.name in UNETS)])

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled="bf16" in self.flags):
            return cross_entropy(self.model(x), y)

    def step(self) -> None:
        torch.autograd.backward(self.forward(self.x, self.y))
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self) -> None:
        with torch.inference_mode():
            self.loss(self.x, self.y)

    def predict(self) -> None:
        """The logits go to pinned memory, and nothing waits for them."""
        with torch.inference_mode(), torch.autocast(self.device, torch.bfloat16):
            self.model(self.x).to("cpu", non_blocking=True)
