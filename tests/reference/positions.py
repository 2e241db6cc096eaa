"""A ViT's position embeddings for 80 pixels, as timm resizes them for other sizes."""

from typing import Any

import torch
from formula import fill, sample
from timm.layers import resample_abs_pos_embed


def references() -> dict[str, Any]:
    table = torch.empty(1, 1 + 5 * 5, 192)
    fill({"pos_embed": table})
    sides = (2, 4, 9)
    return {str(16 * side): sample(resample_abs_pos_embed(table, [side, side])) for side in sides}
