"""Writes the values that the Rust tests compare with. Needs torch, timm, transformers and optax.

python tests/reference/make.py [NAME...]
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

# The models that timm lacks are those of the benchmarks.
sys.path.append(str(Path(__file__).resolve().parents[2] / "benches"))

FILES = ("optimizers", "class_weights", "registry", "families", "positions", "pretrained")


def compact(value: Any) -> str:
    """JSON with the eight digits that an f32 has."""
    rounded = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.8g}"))
    return json.dumps(rounded, separators=(",", ":"))


if __name__ == "__main__":
    for name in sys.argv[1:] or FILES:
        references = import_module(name).references()
        lines = [f'"{key}":{compact(value)}' for key, value in references.items()]
        Path(__file__).with_name(f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
