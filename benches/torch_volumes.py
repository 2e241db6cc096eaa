"""Smolder's patches, loss, sliding window and Dice score, for RAS volumes of cubic voxels."""

import gzip
import math
import random
import struct
from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, grid_sample, pad

NIFTI_TYPES = {2: "u1", 4: "<i2", 8: "<i4", 16: "<f4", 64: "<f8", 512: "<u2"}


def read_nifti(file: Path) -> Tensor:
    """A little-endian NIfTI-1 volume, with its slowest axis first."""
    raw = gzip.decompress(file.read_bytes())
    shape = struct.unpack_from("<3h", raw, 42)[::-1]
    (kind,), (offset,) = struct.unpack_from("<h", raw, 70), struct.unpack_from("<f", raw, 108)
    voxels = np.frombuffer(raw, NIFTI_TYPES[kind], math.prod(shape), int(offset))
    return torch.from_numpy(voxels.astype("f8")).view(shape)


class Case:
    """A normalised image, and a mask whose labels count from zero."""

    def __init__(self, file: Path, device: str) -> None:
        image, mask = read_nifti(file), read_nifti(file.parents[1] / "masks" / file.name).round()
        self.image = ((image - image.mean()) / image.std(correction=0)).float().to(device)
        self.mask = mask.float().to(device)
        self.spots = [(mask == label).nonzero() for label in mask.unique() if label > 0]

    def patches(self, side: int) -> int:
        """How many it gives in an epoch."""
        return min(64, int(math.prod(max(1, length / side) for length in self.image.shape) + 0.5))

    def corner(self, side: int) -> list[int]:
        """The patch stays inside the case, or the case inside the patch."""
        aimed = self.spots and random.random() < 0.5
        spot = random.choice(random.choice(self.spots)).tolist() if aimed else None

        def start(axis: int) -> int:
            room: int = self.image.shape[axis] - side
            if room <= 0 or spot is None:
                return random.randint(*sorted((room, 0)))
            at: int = spot[axis] - random.randrange(side // 4, side - side // 4)
            return min(max(at, 0), room)

        return [start(axis) for axis in range(3)]

    def patch(self, side: int) -> tuple[Tensor, Tensor]:
        """`[1, side, side, side]` values and their classes, varied as by `--augment basic`."""
        steps = random_warp() if random.random() < 0.5 else torch.eye(3)
        middle = torch.tensor(self.corner(side)) + (side - 1) / 2
        # `grid_sample` counts from -1 to 1 between a volume's faces, with the fastest axis first.
        scale = 2 / torch.tensor(self.image.shape)
        affine = torch.cat([steps * scale, ((middle + 0.5) * scale - 1)[None]]).flip(1)
        affine = affine.to(self.image.device, non_blocking=True)
        grid = (places(side, self.image.device) @ affine[:3] + affine[3])[None]
        inside = grid.abs().amax(-1) < 1
        values = grid_sample(self.image[None, None], grid, "bilinear", "border", False)[0] * inside
        classes = grid_sample(self.mask[None, None], grid, "nearest", "zeros", False)[0, 0]
        return values * 1.15 ** random.uniform(-1, 1) + random.uniform(-0.1, 0.1), classes.long()

    def predict(self, model: nn.Module, side: int, classes: int) -> Tensor:
        """The class of each voxel, from windows that overlap by half or more."""
        shape = self.image.shape
        spare = [max(0, side - length) for length in shape]
        image = pad(self.image, [n for gap in spare[::-1] for n in (gap // 2, gap - gap // 2)])
        weights = (-0.5 * (places(side, image.device) / (side / 8)).square().sum(-1)).exp()
        sums = image.new_zeros(classes, *image.shape)
        for window in product(*(windows(length, side) for length in image.shape)):
            sums[(slice(None), *window)] += weights * model(image[window][None, None])[0]
        kept = (slice(gap // 2, gap // 2 + n) for gap, n in zip(spare, shape, strict=True))
        return sums.argmax(0)[tuple(kept)]


@cache
def places(side: int, device: torch.device) -> Tensor:
    """`[side, side, side, 3]`: each voxel of a patch, from its middle."""
    axis = torch.arange(side, device=device) - (side - 1) / 2
    return torch.cartesian_prod(axis, axis, axis).view(side, side, side, 3)


def random_warp() -> Tensor:
    """A turn of up to 15° about any axis, and a zoom by a factor of up to 1.15."""
    pivot = 2 * torch.rand(3) - 1
    turn = pivot / pivot.norm() * math.radians(random.uniform(-15, 15))
    rotation = torch.linalg.matrix_exp(torch.linalg.cross(torch.eye(3), turn[None]))
    return rotation * 1.15 ** random.uniform(-1, 1)


def windows(length: int, side: int) -> list[slice]:
    room = length - side
    steps = math.ceil(room / (side // 2))
    starts = (step * room // max(1, steps) for step in range(steps + 1))
    return [slice(start, start + side) for start in starts]


def dice_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The soft Dice score is over the whole batch, and leaves out the background."""
    predicted = logits.float().softmax(1)[:, 1:]
    truth = torch.stack([labels == label for label in range(1, logits.shape[1])], 1)
    overlaps, sizes = (x.sum((0, 2, 3, 4)) for x in (predicted * truth, predicted + truth))
    dice = (2 * overlaps + 1e-5) / (sizes + 1e-5)
    return cross_entropy(logits.float(), labels) + 1 - dice.mean()


def mean_dice(pairs: list[tuple[Tensor, Tensor]], classes: int) -> float:
    """Over the foreground labels, of each one's mean over the cases where either mask has it."""

    def scores(label: int) -> list[float]:
        masks = ((predicted == label, truth == label) for predicted, truth in pairs)
        return [float(2 * (a & b).sum() / (a.sum() + b.sum())) for a, b in masks if (a | b).any()]

    return fmean(map(fmean, filter(None, map(scores, range(1, classes)))))
