"""What timm and transformers compute from pretrained weights."""

from typing import Any

import timm
import torch
from formula import integers, noise, sample
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.optim import AdaBelief, param_groups_weight_decay
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import GPT2LMHeadModel, ViTForImageClassification

RESNETS = ("resnet18.a1_in1k", "resnet50.a1_in1k")
# "The capital of France is"
PROMPT = [464, 3139, 286, 4881, 318]


def batch(name: str, samples: int, size: int, classes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Grain on squares of colour. To a trained model, pictures of plain noise are all alike."""
    squares = integers(f"{name} squares", 224, samples, size // 32, size // 32, 3)
    squares = squares.repeat_interleave(32, 1).repeat_interleave(32, 2)
    pixels = (squares + integers(f"{name} grain", 32, *squares.shape)) / 255
    images = (pixels - torch.tensor(IMAGENET_DEFAULT_MEAN)) / torch.tensor(IMAGENET_DEFAULT_STD)
    return images.permute(0, 3, 1, 2).contiguous(), integers(f"{name} labels", classes, samples)


def logits(model: nn.Module, samples: int, size: int) -> list[float]:
    with torch.no_grad():
        values: list[float] = model.eval()(batch("test", samples, size, 2)[0]).flatten().tolist()
    return values


def losses(model: nn.Module) -> list[float]:
    """The rate is low, since at 1e-5 PyTorch's own f32 and f64 runs drift past the tolerance."""
    groups = param_groups_weight_decay(model.train(), weight_decay=0.01)
    optimizer = AdaBelief(groups, lr=1e-6, rectify=False)
    history = []
    for step in range(10):
        images, labels = batch(f"step {step % 2}", 8, 96, 1000)
        optimizer.zero_grad()
        loss = cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        history.append(loss.item())
    return history


def resnet(name: str) -> dict[str, Any]:
    model = timm.create_model(name, pretrained=True)
    return {"logits": logits(model, 1, 224), "losses": losses(model)}


def continuation(repository: str) -> dict[str, Any]:
    model, prompt = GPT2LMHeadModel.from_pretrained(repository), torch.tensor([PROMPT])
    tokens = model.generate(prompt, max_new_tokens=50, do_sample=False)
    return {
        "prompt": PROMPT,
        "continuation": tokens[0, len(PROMPT) :].tolist(),
        "last_logits": sample(model(tokens[:, :-1]).logits[0, -1]),
    }


def vit(repository: str) -> dict[str, Any]:
    model = ViTForImageClassification.from_pretrained(repository)
    return {"logits": sample(model(noise("input", 1, 3, 224, 224)).logits)}


def references() -> dict[str, Any]:
    return {
        **{name.split(".")[0]: resnet(name) for name in RESNETS},
        "gpt2": continuation("openai-community/gpt2"),
        "distilgpt2": continuation("distilbert/distilgpt2"),
        "google/vit-base-patch16-224": vit("google/vit-base-patch16-224"),
    }
