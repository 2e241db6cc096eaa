"""Pictures a second that eager PyTorch trains on from a folder of JPEGs, as a line of JSON."""

import argparse
import json
import os
import time
from itertools import chain, islice, repeat
from pathlib import Path

import timm
import torch
from torch.nn.functional import cross_entropy
from torch_pictures import Preprocessing, class_folders
from torch_train import DEVICE, adamw, autocast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    for flag in ("--batch-size", "--image-size", "--warm-up", "--steps"):
        parser.add_argument(flag, type=int, required=True)
    args = parser.parse_args()

    # The cores are for the workers. Where there are enough, one is left to launch kernels.
    torch.set_num_threads(1)
    cores = len(os.sched_getaffinity(0))
    workers = cores - 1 if cores > 4 else cores
    preprocessing = Preprocessing.of_timm(args.model, args.image_size)
    transform = preprocessing.transform("basic", training=True, flip=True)
    pictures = class_folders(args.data / "train", transform)
    loader = torch.utils.data.DataLoader(
        pictures,
        args.batch_size,
        shuffle=True,
        num_workers=workers,
        pin_memory=DEVICE == "cuda",
        persistent_workers=True,
    )
    batches, normalise = chain.from_iterable(repeat(loader)), preprocessing.normaliser(DEVICE)

    torch.backends.cudnn.benchmark = True
    model = timm.create_model(args.model, num_classes=len(pictures.classes))
    optimizer = adamw(model.to(DEVICE, memory_format=torch.channels_last), 1e-3)

    def train(steps: int) -> float:
        """Pictures a second."""
        start, seen = time.perf_counter(), 0
        for pixels, labels in islice(batches, steps):
            with autocast():
                loss = cross_entropy(model(normalise(pixels)), labels.to(DEVICE, non_blocking=True))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen += len(labels)
        torch.get_device_module(DEVICE).synchronize()
        return seen / (time.perf_counter() - start)

    train(args.warm_up)
    print(json.dumps({"rate": train(args.steps), "workers": workers, "pictures": len(pictures)}))


if __name__ == "__main__":
    main()
