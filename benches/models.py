"""PyTorch's side of the models that timm lacks. U-Net and TrafficNet have the zoo's keys."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, linear, max_pool2d, relu, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint


class Checkpointable(nn.Module):
    """Recomputes its blocks on request, as timm's models do."""

    recompute = False

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.recompute = enable

    def run(self, block: nn.Module, x: Tensor) -> Tensor:
        return checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(gelu(self.fc1(self.norm2(x)), approximate="tanh"))


class Gpt2(Checkpointable):
    """From `[batch, length]` tokens to `[batch * length, tokens]` logits."""

    def __init__(self, tokens: int, context: int, depth: int, width: int, heads: int) -> None:
        super().__init__()
        # Padded to a multiple of 64, without which PyTorch's output layer is much slower.
        self.wte = nn.Embedding(-(-tokens // 64) * 64, width)
        self.wpe = nn.Embedding(context, width)
        nn.init.normal_(self.wte.weight, std=0.02)
        self.blocks = nn.ModuleList(GptBlock(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.wte(tokens) + self.wpe.weight[: tokens.shape[1]]
        for block in self.blocks:
            x = self.run(block, x)
        return linear(self.norm(x), self.wte.weight).flatten(0, 1)


def layer(kind: str, axes: int, *args: int, **options: Any) -> nn.Module:
    return getattr(nn, f"{kind}{axes}d")(*args, **options)


class Residual(nn.Module):
    def __init__(self, axes: int, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1 = layer("Conv", axes, inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = layer("BatchNorm", axes, outputs)
        self.conv2 = layer("Conv", axes, outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = layer("BatchNorm", axes, outputs)
        self.skip = layer("Conv", axes, inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.conv2(relu(self.norm1(self.conv1(x)), inplace=True)))
        return relu(y + self.skip(x), inplace=True)


class Level(nn.Module):
    def __init__(self, axes: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.enlarge = layer("ConvTranspose", axes, inputs, outputs, 2, 2)
        self.merge = Residual(axes, 2 * outputs, outputs)

    def join(self, x: Tensor, skip: Tensor) -> Tensor:
        x = self.enlarge(x)
        # An odd size was rounded up on the way down.
        if x.shape != skip.shape:
            x = x[tuple(map(slice, skip.shape))]
        return torch.cat([x, skip], 1)


class UNet(Checkpointable):
    """A residual U-Net over two or three axes."""

    def __init__(self, axes: int, channels: int, classes: int) -> None:
        super().__init__()
        widths = (32, 64, 128, 256)
        deeper = [Residual(axes, a, b, 2) for a, b in pairwise(widths)]
        self.down = nn.ModuleList([Residual(axes, channels, widths[0]), *deeper])
        self.bottom = Residual(axes, widths[-1], widths[-1])
        self.up = nn.ModuleList(Level(axes, a, b) for a, b in pairwise(reversed(widths)))
        self.head = layer("Conv", axes, widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(x := self.run(block, x))
        x = self.run(self.bottom, x)
        for level, skip in zip(self.up, reversed(skips[:-1]), strict=True):
            x = self.run(level.merge, level.join(x, skip))
        return self.head(x)


class TrafficStage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.conv2(relu(self.conv1(x), inplace=True)), inplace=True)
        return max_pool2d(self.norm(x), 2)


class TrafficNet(Checkpointable):
    """Six convolutions and three dense layers."""

    def __init__(self, channels: int, classes: int, size: int) -> None:
        super().__init__()
        widths = pairwise((channels, 32, 64, 128))
        self.stages = nn.ModuleList(TrafficStage(*pair) for pair in widths)
        self.fc1 = nn.Linear(128 * (size // 8) ** 2, 128)
        self.fc2 = nn.Linear(128, 128)
        self.head = nn.Linear(128, classes)

    def forward_features(self, x: Tensor) -> Tensor:
        for stage in self.stages:
            x = self.run(stage, x)
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.fc2(self.fc1(self.forward_features(x).flatten(1))))
