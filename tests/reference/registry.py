"""Each model's size, keys and preprocessing, as timm and transformers have them."""

from typing import Any

import timm
import torch
from formula import words
from models import TrafficNet, UNet
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

TIMM = (
    "convnext_tiny.in12k_ft_in1k",
    "convnext_small.in12k_ft_in1k",
    "convnext_base.fb_in22k_ft_in1k",
    "densenet121.ra_in1k",
    "densenet161.tv_in1k",
    "densenet169.tv_in1k",
    "densenet201.tv_in1k",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3_large_100.ra_in1k",
    "efficientnet_b0.ra_in1k",
    "efficientnet_b1.ra4_e3600_r240_in1k",
    "efficientnet_b2.ra_in1k",
    "efficientnet_b3.ra2_in1k",
    "efficientnet_b4.ra2_in1k",
    "resnet18.a1_in1k",
    "resnet34.a1_in1k",
    "resnet50.a1_in1k",
    "resnet101.a1h_in1k",
    "resnet152.a1h_in1k",
    "resnext50_32x4d.a1h_in1k",
    "resnext101_32x8d.tv_in1k",
    "wide_resnet50_2.racm_in1k",
    "wide_resnet101_2.tv_in1k",
    "seresnet50.a1_in1k",
    "seresnext50_32x4d.racm_in1k",
    "vgg11.tv_in1k",
    "vgg13.tv_in1k",
    "vgg16.tv_in1k",
    "vgg19.tv_in1k",
    "vgg11_bn.tv_in1k",
    "vgg13_bn.tv_in1k",
    "vgg16_bn.tv_in1k",
    "vgg19_bn.tv_in1k",
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "vit_base_patch16_224.augreg2_in21k_ft_in1k",
)
GPTS: dict[str, dict[str, int]] = {
    "gpt2": {},
    "distilgpt2": {"n_layer": 6},
    "gpt_nano": {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 256, "n_positions": 128},
}


def describe(model: nn.Module) -> dict[str, Any]:
    lines = sorted(f"{key} {list(tensor.shape)}" for key, tensor in model.state_dict().items())
    return {
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "keys": int(words("\n".join(lines), 1)[0]),
    }


def from_timm(name: str) -> dict[str, Any]:
    model = timm.create_model(name)
    config = model.pretrained_cfg
    return describe(model) | {
        "repository": config["hf_hub_id"],
        "head": config["classifier"],
        "preprocessing": {
            "size": config["input_size"][-1],
            "crop": config["crop_pct"],
            "interpolation": config["interpolation"],
            "normalization": {"mean": config["mean"], "deviation": config["std"]},
        },
    }


def references() -> dict[str, Any]:
    with torch.device("meta"):
        return {
            **{name.split(".")[0]: from_timm(name) for name in TIMM},
            **{name: describe(GPT2LMHeadModel(GPT2Config(**s))) for name, s in GPTS.items()},
            "trafficnet": describe(TrafficNet(1, 43, 32)),
            "unet2d": describe(UNet(2, 3, 2)),
            "unet3d": describe(UNet(3, 1, 2)),
        }
