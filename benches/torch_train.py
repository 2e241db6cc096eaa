"""What `smolder train --optimizer adamw --json` does, in PyTorch, for the recipes of tasks.py.

The data stays in memory, and is evaluated only at the end.
"""

import argparse
import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import timm
import torch
from models import Gpt2, TrafficNet, UNet
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch_pictures import Preprocessing, class_folders
from torch_volumes import Case, dice_cross_entropy, mean_dice

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Batch = tuple[Tensor, Tensor]


@dataclass
class Task:
    model: nn.Module
    # The samples of an epoch.
    samples: int
    # Loads an epoch's batches, given the samples of each.
    epoch: Callable[[Iterable[Tensor]], Iterator[Batch]]
    evaluate: Callable[[], dict[str, float]]
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    # Whether launching its kernels takes far longer than running them.
    is_host_bound: bool = False


def autocast() -> Any:
    """Smolder, too, keeps to f32 on the CPU."""
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")


def adamw(model: nn.Module, rate: float) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, rate, fused=True)


def schedule(step: int, steps: int) -> float:
    """The share of the full rate at a step, counted from one."""
    warm_up = math.ceil(steps / 20)
    if step <= warm_up:
        return step / warm_up
    return (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up + 1))) / 2


def batch_sizes(samples: int, size: int) -> list[int]:
    sizes = [min(size, samples - start) for start in range(0, samples, size)]
    # BatchNorm cannot train on one sample.
    if samples > size > 2 and sizes[-1] == 1:
        sizes[-2:] = size - 1, 2
    return sizes


def zero_biases(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)


def classify(model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    outputs = [(model(inputs).float(), labels) for inputs, labels in batches]
    logits, labels = map(torch.cat, zip(*outputs, strict=True))
    return {
        "val_loss": cross_entropy(logits, labels).item(),
        "val_accuracy": (logits.argmax(1) == labels).float().mean().item(),
    }


def classifier(args: argparse.Namespace, classes: int) -> tuple[nn.Module, Preprocessing]:
    if args.model == "trafficnet":
        model = TrafficNet(1, classes, Preprocessing.size)
        zero_biases(model)
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
        return model, Preprocessing()
    model = timm.create_model(args.model)
    timm.models.load_checkpoint(model, args.weights)
    model.reset_classifier(classes)
    zero_biases(model.get_classifier())
    return model, Preprocessing.of_timm(args.model, 224)


def classification(args: argparse.Namespace) -> Task:
    train, val = (class_folders(args.data / split) for split in ("train", "val"))
    model, preprocessing = classifier(args, len(train.classes))
    normalise = preprocessing.normaliser(DEVICE)

    def loader(folder: Any) -> Callable[[Tensor], Batch]:
        transform = preprocessing.transform(args.augment, training=folder is train, flip=args.flip)
        pictures = [picture for picture, _ in folder]
        labels = torch.tensor([train.class_to_idx[folder.classes[i]] for i in folder.targets])
        if args.augment == "none":
            pictures, transform = [transform(x) for x in pictures], torch.as_tensor

        def load(samples: Tensor) -> Batch:
            pixels = torch.stack([transform(pictures[i]) for i in samples.tolist()])
            return normalise(pixels), labels[samples].to(DEVICE, non_blocking=True)

        return load

    def evaluate() -> dict[str, float]:
        return classify(model, map(loader(val), torch.arange(len(val)).split(args.batch_size)))

    load = loader(train)
    model.to(DEVICE, memory_format=torch.channels_last)
    return Task(model, len(train), lambda batches: map(load, batches), evaluate)


def unet(classes: int) -> nn.Module:
    model = UNet(3, 1, classes)
    zero_biases(model)
    for module in model.modules():
        if isinstance(module, nn.ConvTranspose3d):
            nn.init.normal_(module.weight, std=module.in_channels**-0.5)
        elif isinstance(module, nn.Conv3d) and module.kernel_size[0] > 1:
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return model.to(DEVICE, memory_format=torch.channels_last_3d)


def segmentation(args: argparse.Namespace) -> Task:
    train, val = (
        [Case(file, DEVICE) for file in sorted((args.data / split / "images").iterdir())]
        for split in ("train", "val")
    )
    side, classes = args.patch_size, 1 + max(int(case.mask.max()) for case in train)
    model, sources = unet(classes), [case for case in train for _ in range(case.patches(side))]

    def load(samples: Tensor) -> Batch:
        values, labels = zip(*(sources[i].patch(side) for i in samples.tolist()), strict=True)
        return torch.stack(values), torch.stack(labels)

    def evaluate() -> dict[str, float]:
        pairs = [(case.predict(model, side, classes), case.mask) for case in val]
        return {"val_dice": mean_dice(pairs, classes)}

    return Task(
        model, len(sources), lambda batches: map(load, batches), evaluate, dice_cross_entropy
    )


def gpt_nano(tokens: int, context: int) -> nn.Module:
    depth, width, heads, dropout = 4, 128, 4, 0.1
    model = Gpt2(tokens, context, depth, width, heads)
    # Without the padding, whose rows would take a share of the softmax.
    model.wte = nn.Embedding(tokens, width)
    zero_biases(model)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            ends_branch = name.endswith(("proj.weight", "fc2.weight"))
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * depth if ends_branch else 1))
    for block in model.blocks:
        block.proj = nn.Sequential(block.proj, nn.Dropout(dropout))
        block.fc2 = nn.Sequential(block.fc2, nn.Dropout(dropout))
    model.blocks.insert(0, nn.Dropout(dropout))
    return model.to(DEVICE)


def language(args: argparse.Namespace) -> Task:
    text, context = args.data.read_text(encoding="utf-8-sig"), args.context
    ids = {character: i for i, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([ids[character] for character in text], device=DEVICE)
    train, val = tokens.tensor_split([len(tokens) * 9 // 10])
    model = gpt_nano(len(ids), context)
    # As many windows as fit behind any offset below the context.
    samples = len(train) // context - 1

    def epoch(batches: Iterable[Tensor]) -> Iterator[Batch]:
        offset = random.randrange(len(train) - samples * context)
        windows = train[offset:].unfold(0, context + 1, context)
        for batch in batches:
            rows = windows[batch.to(DEVICE, non_blocking=True)]
            yield rows[:, :-1], rows[:, 1:].flatten()

    def evaluate() -> dict[str, float]:
        windows = zip(val[:-1].split(context), val[1:].split(context), strict=True)
        return classify(model, ((inputs[None], labels) for inputs, labels in windows))

    return Task(model, samples, epoch, evaluate, is_host_bound=True)


def replayed(backward: Callable[[Batch], None], example: Batch) -> Callable[[Batch], None]:
    """`backward` as a CUDA graph for batches of the example's shape. It runs the same kernels."""
    static, graph = (example[0].clone(), example[1].clone()), torch.cuda.CUDAGraph()
    for _ in range(3):
        backward(static)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        backward(static)

    def replay(batch: Batch) -> None:
        if batch[0].shape != static[0].shape:
            backward(batch)
            return
        for target, source in zip(static, batch, strict=True):
            target.copy_(source)
        graph.replay()

    return replay


def fit(task: Task, args: argparse.Namespace) -> None:
    optimizer, sizes = adamw(task.model, args.lr), batch_sizes(task.samples, args.batch_size)

    def backward(batch: Batch) -> None:
        # A graph needs the gradients to stay where they are.
        optimizer.zero_grad(set_to_none=False)
        with autocast():
            loss = task.loss(task.model(batch[0]), batch[1])
        loss.backward()

    epochs = (task.epoch(torch.randperm(task.samples).split(sizes)) for _ in range(args.epochs))
    run: Callable[[Batch], None] = backward
    for step, batch in enumerate(chain.from_iterable(epochs), 1):
        if step == 1 and task.is_host_bound and DEVICE == "cuda":
            run = replayed(backward, batch)
        run(batch)
        for group in optimizer.param_groups:
            group["lr"] = args.lr * schedule(step, args.epochs * len(sizes))
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--lr", type=float, required=True)
    for flag in ("--batch-size", "--epochs", "--seed"):
        parser.add_argument(flag, type=int, required=True)
    parser.add_argument("--weights", help="for timm's classifiers")
    parser.add_argument("--patch-size", type=int, help="for unet3d")
    parser.add_argument("--context", type=int, help="for gpt_nano")
    parser.add_argument("--augment", choices=["none", "basic"], default="basic")
    parser.add_argument("--flip", action="store_true", help="for classifiers")
    args = parser.parse_args()
    if args.flip and args.augment == "none":
        parser.error("--flip needs --augment basic here")
    if args.model == "unet3d" and args.augment == "none":
        parser.error("patches are always augmented here")

    # Runs share the cores.
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        # A graph cannot be captured on the default stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    random.seed(args.seed)
    torch.manual_seed(args.seed)
    task = {"unet3d": segmentation, "gpt_nano": language}.get(args.model, classification)(args)
    fit(task, args)
    task.model.eval()
    with torch.no_grad(), autocast():
        print(json.dumps(task.evaluate()))


if __name__ == "__main__":
    main()
