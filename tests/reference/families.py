"""Logits and gradients of a small member of each family, from weights by formula."""

from collections.abc import Callable
from typing import Any

import timm
import torch
from formula import fill, integers, noise, sample
from models import TrafficNet, UNet
from registry import GPTS
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GPT2Config, GPT2LMHeadModel

CLASSES = 10
# Some have other channels than their pretrained weights, and some sizes halve to odd ones.
TIMM = {
    "resnet18": (4, 3, 64, 64),
    "resnet50": (4, 3, 64, 64),
    "resnext50_32x4d": (4, 3, 64, 64),
    "wide_resnet50_2": (4, 3, 64, 64),
    "seresnet50": (4, 3, 64, 64),
    "convnext_tiny": (2, 3, 70, 70),
    "mobilenetv2_100": (4, 3, 64, 64),
    "mobilenetv3_small_100": (4, 1, 70, 70),
    "mobilenetv3_large_100": (4, 3, 64, 64),
    "efficientnet_b0": (4, 3, 70, 70),
    "vit_tiny_patch16_224": (2, 4, 48, 48),
    "vgg11": (2, 3, 32, 32),
    "vgg11_bn": (2, 3, 70, 70),
    "densenet121": (4, 3, 70, 70),
}
# From transformers' names to the zoo's, from which the weights' values come.
GPT_NAMES = {
    "transformer.h.": "blocks.",
    "transformer.": "",
    "ln_f": "norm",
    "ln_": "norm",
    "attn.c_attn": "attn.qkv",
    "attn.c_proj": "attn.proj",
    "mlp.c_fc": "mlp.fc1",
    "mlp.c_proj": "mlp.fc2",
}


def project(gradients: dict[str, Tensor]) -> list[float]:
    """Each gradient, by sorted key, projected on a direction made from that key."""
    pairs = sorted(gradients.items())
    return [float((g * noise(f"{key} direction", *g.shape)).sum()) for key, g in pairs]


def measure(
    model: Any, forward: Callable[[], Tensor], rename: Callable[[Any], dict[str, Tensor]] = dict
) -> dict[str, Any]:
    """`forward` gives logits with the classes second."""
    fill(rename(model.state_dict()))
    model.eval()
    logits = sample(forward())
    model.train()
    training = forward()
    labels = integers("labels", CLASSES, *training[:, 0].shape)
    torch.autograd.backward(cross_entropy(training, labels))
    return {
        "logits": logits,
        "training_logits": sample(training),
        "gradients": project(rename({key: p.grad for key, p in model.named_parameters()})),
    }


def dense(model: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    return {"input": shape} | measure(model, lambda: model(noise("input", *shape)))


def classifier(model: Any, shape: tuple[int, ...]) -> dict[str, Any]:
    fill(model.state_dict())
    features = model.eval().forward_features(noise("input", *shape))
    if features.dim() == 3:
        features = features[:, 1:].transpose(1, 2).unflatten(2, model.patch_embed.grid_size)
    return dense(model, shape) | {"features": sample(features), "map": list(features.shape)}


def from_timm(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    sized = {"img_size": shape[-1]} if name.startswith("vit") else {}
    model = timm.create_model(name, num_classes=CLASSES, in_chans=shape[1], **sized)
    return classifier(model, shape)


def as_in_the_zoo(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, tensor in tensors.items():
        for theirs, ours in GPT_NAMES.items():
            key = key.replace(theirs, ours)
        renamed[key] = tensor.t() if key.startswith("blocks.") else tensor
    renamed.pop("lm_head.weight", None)
    return renamed


def gpt(shape: tuple[int, int]) -> dict[str, Any]:
    sizes = GPTS["gpt_nano"] | {"vocab_size": CLASSES, "n_positions": shape[1]}
    model = GPT2LMHeadModel(GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    tokens = integers("input", CLASSES, *shape)
    found = measure(model, lambda: model(tokens).logits.transpose(1, 2), as_in_the_zoo)
    return {"input": shape} | found


def with_instance_norm(model: Any) -> Any:
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, nn.BatchNorm2d):
                setattr(parent, name, nn.InstanceNorm2d(child.num_features, affine=True))
    return model


def references() -> dict[str, Any]:
    return {
        **{name: from_timm(name, shape) for name, shape in TIMM.items()},
        "trafficnet": classifier(TrafficNet(1, CLASSES, 32), (4, 1, 32, 32)),
        "unet2d": dense(UNet(2, 3, CLASSES), (2, 3, 27, 22)),
        "unet2d_instance": dense(with_instance_norm(UNet(2, 3, CLASSES)), (2, 3, 27, 38)),
        "unet3d": dense(UNet(3, 1, CLASSES), (2, 1, 9, 14, 11)),
        "gpt_nano": gpt((3, 37)),
    }
