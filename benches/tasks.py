"""Trains each task in Smolder and in PyTorch, by one recipe on one split, and prints the scores.

This takes torch, torchvision and timm. A task runs if its data is given.
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import HERE, add_binary_flag, binary, measure


def choose_splits(groups: set[str], rng: random.Random) -> dict[str, str]:
    """Holds a fifth of the groups out."""
    held_out = rng.sample(sorted(groups), max(1, round(len(groups) / 5)))
    return {group: "val" if group in held_out else "train" for group in groups}


def link(file: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / file.name).symlink_to(file.absolute())


def split_tracks(source: Path, target: Path) -> None:
    """The frames of a track show one sign, so they stay together."""
    rng = random.Random(0)
    for folder in sorted({file.parent for file in source.glob("*/*.ppm")}):
        tracks = {file: file.name.split("_")[0] for file in folder.glob("*.ppm")}
        splits = choose_splits(set(tracks.values()), rng)
        for file, track in tracks.items():
            link(file, target / splits[track] / folder.name)


def split_cases(source: Path, target: Path) -> None:
    names = {file.name for file in source.glob("imagesTr/[!.]*.nii.gz")}
    for name, split in choose_splits(names, random.Random(0)).items():
        link(source / "imagesTr" / name, target / split / "images")
        link(source / "labelsTr" / name, target / split / "masks")


@dataclass
class Recipe:
    """Both sides take these flags. All else is Smolder's default, which torch_train.py copies."""

    model: str
    batch_size: int
    lr: float
    epochs: int
    flags: str
    metric: str
    split: Callable[[Path, Path], None] | None = None


RECIPES = {
    "flowers": Recipe("resnet50", 32, 1e-3, 10, "--augment=basic --flip", "val_accuracy"),
    "gtsrb": Recipe("trafficnet", 64, 1e-3, 60, "--augment=basic", "val_accuracy", split_tracks),
    "hippocampus": Recipe(
        "unet3d", 4, 1e-3, 40, "--augment=basic --patch-size=48", "val_dice", split_cases
    ),
    "text": Recipe("gpt_nano", 64, 2e-3, 60, "--context=128", "val_loss"),
}


def commands(task: str, args: argparse.Namespace, scratch: Path) -> dict[str, list[list[str]]]:
    """Each side's command for each seed, on a split that is made in `scratch` if need be."""
    recipe, data = RECIPES[task], getattr(args, task)
    if recipe.split:
        recipe.split(data, scratch / "data")
        data = scratch / "data"
    flags = [
        f"--model={recipe.model}",
        f"--data={data}",
        f"--lr={recipe.lr}",
        f"--batch-size={recipe.batch_size}",
        f"--epochs={args.epochs or recipe.epochs}",
        *recipe.flags.split(),
        *([f"--weights={args.weights}"] if task == "flowers" else []),
    ]
    ours = [*binary(args), "train", "--json", "--optimizer=adamw", *flags]
    theirs = [sys.executable, str(HERE / "torch_train.py"), *flags]
    seeds = range(args.seeds)
    return {
        "Smolder": [[*ours, f"--seed={seed}", f"--out={scratch / str(seed)}"] for seed in seeds],
        "PyTorch": [[*theirs, f"--seed={seed}"] for seed in seeds],
    }


def score(command: list[str], metric: str) -> float:
    """NaN for a run that fails, so that the other runs are not lost with it."""
    try:
        return float(measure(command)[metric])
    except SystemExit as failure:
        print(failure, file=sys.stderr)
        return math.nan


def table(task: str, scores: dict[str, list[float]]) -> str:
    metric = RECIPES[task].metric
    means = {side: statistics.fmean(seeds) for side, seeds in scores.items()}
    lines = [f"{task}, {metric}"]
    for side, seeds in scores.items():
        each = " ".join(f"{value:.4f}" for value in seeds)
        lines.append(f"  {side:12}{means[side]:7.4f}  by seed: {each}")
    gap = means["Smolder"] - means["PyTorch"]
    size = f"{gap / means['PyTorch']:+.1%}" if metric == "val_loss" else f"{100 * gap:+.1f} points"
    return "\n".join([*lines, f"  {'difference':12}{gap:+7.4f}  {size}"])


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowers", type=Path, help="train/CLASS/* and val/CLASS/*")
    parser.add_argument("--gtsrb", type=Path, help="CLASS/TRACK_FRAME.ppm")
    parser.add_argument("--hippocampus", type=Path, help="imagesTr/ and labelsTr/")
    parser.add_argument("--text", type=Path, help="a UTF-8 file")
    parser.add_argument("--weights", type=Path, help="timm's resnet50.a1_in1k, as .safetensors")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each task on each side")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time")
    parser.add_argument("--epochs", type=int, help="in place of the recipes', for a quick trial")
    add_binary_flag(parser)
    args = parser.parse_args()
    args.tasks = [task for task in RECIPES if getattr(args, task)]
    if not args.tasks:
        parser.error("give the data of at least one task")
    if args.flowers and not args.weights:
        parser.error("--flowers needs --weights")
    for path in vars(args).values():
        if isinstance(path, Path) and not path.exists():
            parser.error(f"{path} does not exist")
    return args


def main() -> None:
    args, failed = arguments(), False
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        runs = {}
        for task in args.tasks:
            (folder := Path(scratch, task)).mkdir()
            runs[task] = {
                side: [pool.submit(score, command, RECIPES[task].metric) for command in seeds]
                for side, seeds in commands(task, args, folder).items()
            }
        for task, sides in runs.items():
            scores = {side: [run.result() for run in seeds] for side, seeds in sides.items()}
            failed |= any(math.isnan(sum(seeds)) for seeds in scores.values())
            print(table(task, scores), flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
