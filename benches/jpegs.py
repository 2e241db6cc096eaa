"""Pictures a second when training from a folder of JPEGs, in Smolder and in eager bf16 PyTorch.

Both sides run on the same cores, and only their steady state is timed. This takes Linux, torch,
torchvision and timm.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle, islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from commands import HERE, add_binary_flag, binary, measure, row
from PIL import Image

# A typical size in ImageNet.
SIZE = (500, 375)
ORIGINALS, CLASSES = 100, 10
# Batches past the last step, so that a loader which reads ahead has work until the end.
SPARE_BATCHES = 100


def generated(seed: int) -> Any:
    """Noise at every scale, fainter where it is finer and mostly grey, as in a photograph."""
    rng, pixels = np.random.default_rng(seed), 128.0
    for scale in (1, 2, 4, 8, 16, 32, 64):
        shape = (SIZE[1] // scale, SIZE[0] // scale)
        noise = 128 + rng.normal(0, 32, (*shape, 1)) + rng.normal(0, 10, (*shape, 3))
        layer = Image.fromarray(noise.clip(0, 255).astype("u1")).resize(SIZE)
        pixels = pixels + (np.asarray(layer, "f4") - 128) * 0.2 * scale**0.4
    return Image.fromarray(np.clip(pixels, 0, 255).astype("u1"))


def originals(photos: Path | None) -> Iterator[Any]:
    if photos is None:
        return map(generated, range(ORIGINALS))
    files = sorted(file for file in photos.rglob("*") if file.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        sys.exit(f"error: {photos} holds no JPEG")
    spread = files[:: max(1, len(files) // ORIGINALS)][:ORIGINALS]
    return (Image.open(file).convert("RGB").resize(SIZE) for file in spread)


def make_data(args: argparse.Namespace, scratch: Path) -> Path:
    """More links than a run reads. None comes twice, so Smolder's decode cache never has it."""
    files = []
    for index, picture in enumerate(originals(args.photos)):
        files.append(scratch / f"{index}.jpg")
        picture.save(files[-1], quality=90)
    count = (args.warm_up + args.steps + SPARE_BATCHES) * args.batch_size
    for split, links in (("train", count), ("val", CLASSES)):
        folders = [scratch / "data" / split / str(label) for label in range(CLASSES)]
        for folder in folders:
            folder.mkdir(parents=True)
        for index, file in enumerate(islice(cycle(files), links)):
            os.link(file, folders[index % CLASSES] / f"{index}.jpg")
    size = statistics.fmean(file.stat().st_size for file in files)
    print(f"{count} JPEGs of {SIZE[0]}×{SIZE[1]}, {size / 1000:.0f} kB on average", flush=True)
    return scratch / "data"


def arrivals(process: subprocess.Popen[bytes], metrics: Path) -> dict[int, float]:
    """When each step first shows in the metrics, until the process ends."""
    times: dict[int, float] = {}
    read, running = 0, True
    while running:
        time.sleep(0.005)
        running = process.poll() is None
        if metrics.exists():
            with metrics.open("rb") as file:
                file.seek(read)
                lines, now = [line for line in file if line.endswith(b"\n")], time.perf_counter()
            for line in lines:
                times.setdefault(json.loads(line)["step"], now)
                read += len(line)
    return times


def smolder_rate(args: argparse.Namespace, flags: list[str]) -> float:
    last: int = args.warm_up + args.steps
    with TemporaryDirectory() as out:
        command = [*binary(args), "train", *flags, f"--out={out}", f"--steps={last}"]
        try:
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                times = arrivals(process, Path(out, "metrics.jsonl"))
        except OSError as error:
            sys.exit(f"error: {error}")
    if process.returncode:
        sys.exit(f"error: {subprocess.CalledProcessError(process.returncode, command)}")
    return float(args.steps * args.batch_size / (times[last] - times[args.warm_up]))


def compare(args: argparse.Namespace, model: str, data: Path) -> list[str]:
    sizes = [f"--batch-size={args.batch_size}", f"--image-size={args.image_size}"]
    flags = [f"--model={model}", f"--data={data}", *sizes]
    ours = smolder_rate(args, [*flags, "--flip"])
    length = [f"--warm-up={args.warm_up}", f"--steps={args.steps}"]
    theirs = measure([sys.executable, str(HERE / "torch_jpegs.py"), *flags, *length])
    if theirs["pictures"] < (args.warm_up + args.steps) * args.batch_size:
        print("warning: pictures come twice, so Smolder caches and evaluates", file=sys.stderr)
    rate = theirs["rate"]
    return [f"{ours:.0f}", f"{rate:.0f}", f"{ours / rate:.2f}", str(theirs["workers"])]


def main() -> None:
    available = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=["resnet50"])
    parser.add_argument("--cores", nargs="+", type=int, default=[len(available)], metavar="N")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=Path, help="train/CLASS/* and val/CLASS/*, used as they are")
    source.add_argument("--photos", type=Path, help="JPEGs to resize, in place of generated ones")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--image-size", type=int, default=224)
    parser.add_argument("--warm-up", type=int, default=50, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=300, help="steps that are timed")
    add_binary_flag(parser)
    args = parser.parse_args()
    if not all(1 <= cores <= len(available) for cores in args.cores):
        parser.error(f"--cores must be from 1 to {len(available)}")
    if min(args.warm_up, args.steps) < 1:
        parser.error("--warm-up and --steps must be at least 1")

    with TemporaryDirectory() as scratch:
        data = args.data or make_data(args, Path(scratch))
        print(row("pictures a second", ["cores", "Smolder", "PyTorch", "ratio", "workers"]))
        for model, cores in product(args.model, args.cores):
            # Both sides inherit it.
            os.sched_setaffinity(0, available[:cores])
            print(row(model, [str(cores), *compare(args, model, data)]), flush=True)


if __name__ == "__main__":
    main()
