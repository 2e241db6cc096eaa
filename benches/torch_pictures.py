"""Smolder's preparation of pictures, in torchvision. They stay bytes until they reach the card."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision import datasets, transforms  # type: ignore

MAX_ORDINARY_ASPECT = 1.6


def standardise(picture: Any) -> Any:
    """Gives the middle of a grey square a fixed mean and spread."""
    levels, border = np.array(picture, dtype=np.float32), picture.width // 4
    middle = levels[border:-border, border:-border]
    levels = 128 + (levels - middle.mean()) * 51 / max(middle.std(), 1)
    return levels.clip(0, 255).astype(np.uint8)


@dataclass
class Preprocessing:
    """The defaults are TrafficNet's on GTSRB."""

    size: int = 32
    crop: float | None = None
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.5,)
    deviation: tuple[float, ...] = (0.5,)

    @staticmethod
    def of_timm(model: str, size: int) -> "Preprocessing":
        config = timm.get_pretrained_cfg(model)
        return Preprocessing(size, config.crop_pct, config.interpolation, config.mean, config.std)

    def jitter(self, picture: Any) -> Any:
        share = random.uniform(0.8, 1) ** 0.5
        width, height = (share * side for side in picture.size)
        left, top = (random.random() * (1 - share) * side for side in picture.size)
        box = (left, top, left + width, top + height)
        return picture.resize((self.size, self.size), Image.Resampling.BILINEAR, box)

    def resize_whole(self, image: Any, training: bool) -> Any:
        """Resize all of `image`, in training within random margins that repeat its edges."""
        totals = [random.randint(0, self.size // 8) if training else 0 for _ in range(2)]
        left, top = (random.randint(0, total) for total in totals)
        inner = [self.size - total for total in totals]
        resized = image.resize(inner, Image.Resampling[self.interpolation.upper()])
        return transforms.Pad([left, top, totals[0] - left, totals[1] - top], 0, "edge")(resized)

    def transform(self, augment: str, training: bool, flip: bool) -> Callable[[Any], Tensor]:
        """From a Pillow picture to `[size, size, channels]` bytes."""
        mode = transforms.InterpolationMode(self.interpolation)
        whole = transforms.Resize((self.size, self.size), mode)
        if augment == "none":
            steps = [whole]
        elif self.crop is None:
            steps = [self.jitter if training else whole]
        elif training:
            steps = [transforms.RandomResizedCrop(self.size, (0.35, 1.0), interpolation=mode)]
        else:
            resize = transforms.Resize(int(self.size / self.crop), mode)
            steps = [resize, transforms.CenterCrop(self.size)]
        crop = transforms.Compose(steps)

        def crop_unless_elongated(image: Any) -> Any:
            if augment != "none" and max(image.size) > MAX_ORDINARY_ASPECT * min(image.size):
                return self.resize_whole(image, training)
            return crop(image)

        steps = [crop_unless_elongated]
        if flip and training:
            steps.append(transforms.RandomHorizontalFlip())
        if len(self.mean) == 1:
            steps += [transforms.Grayscale(), standardise]
        chain: Callable[[Any], Tensor] = transforms.Compose(
            [*steps, np.array, np.atleast_3d, torch.from_numpy]
        )
        return chain

    def normaliser(self, device: str) -> Callable[[Tensor], Tensor]:
        """From a batch of bytes to a model's input, which is channels-last as the bytes were."""
        mean, deviation = (255 * torch.tensor(x).to(device) for x in (self.mean, self.deviation))
        return lambda x: ((x.to(device, non_blocking=True) - mean) / deviation).permute(0, 3, 1, 2)


class_folders = datasets.ImageFolder
