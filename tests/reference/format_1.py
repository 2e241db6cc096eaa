"""Writes format_1.tar.gz: runs and exports of release a2fea15, their data, and its results.

Usage: python tests/reference/format_1.py SMOLDER_BINARY_OF_THAT_RELEASE

Each run starts from periodic weights and trains only its last layers, so that it compresses well.
"""

import gzip
import json
import math
import random
import shutil
import struct
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

# run.json stores absolute paths, so the directory has a fixed name.
WORK_DIRECTORY = Path("/tmp/smolder-format-1")
VOCABULARY = "the a small red green boat river stone runs sleeps under near old new bird tree"
WEIGHT_PERIOD = 61

# The data, and the flags apart from the weights and the length, of each run.
GPT = "--model gpt_nano --context 16 --batch-size 4"
RUNS = {
    "classifier": ("photos", "--model trafficnet --image-size 8 --batch-size 4 --ema 0.9"),
    "compact": ("split_photos", "--model trafficnet --image-size 8 --batch-size 4 --compact-state"),
    "unet2d": ("squares", "--model unet2d --patch-size 16 --batch-size 2"),
    "unet3d": ("volumes", "--model unet3d --patch-size 16 --batch-size 2"),
    "characters": ("book.txt", GPT),
    "bpe": ("chapters", f"{GPT} --tokenizer bpe.json"),
}
FIRST_TRAINED_STAGE = {"trafficnet": "fc2", "unet2d": "head", "unet3d": "head", "gpt_nano": "norm"}


def write_file(name: str, content: bytes) -> None:
    path = WORK_DIRECTORY / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def encode_nifti(side: int, voxels: list[int]) -> bytes:
    """Return a gzipped NIfTI-1 cube of unsigned bytes."""
    header = bytearray(352)
    struct.pack_into("<i", header, 0, 348)
    struct.pack_into("<8h", header, 40, 3, side, side, side, 1, 1, 1, 1)
    struct.pack_into("<2h", header, 70, 2, 8)
    struct.pack_into("<5f", header, 76, 1, 1, 1, 1, 0)
    struct.pack_into("<f", header, 108, 352)
    header[344:348] = b"n+1\0"
    return gzip.compress(bytes(header) + bytes(voxels), mtime=0)


def write_data(rng: random.Random) -> None:
    for directory, count in ("photos", 10), ("split_photos/train", 6), ("split_photos/val", 2):
        for name, level in ("dark", 20), ("light", 150):
            for index in range(count):
                pixels = bytes(level + rng.randrange(100) for _ in range(9 * 8 * 3))
                write_file(f"{directory}/{name}/{index}.ppm", b"P6 9 8 255\n" + pixels)
    for index in range(5):
        labels = [7 * ((offset % 16 // 4 + index) % 2) for offset in range(16**3)]
        values = [20 * label + rng.randrange(100) for label in labels]
        write_file(f"volumes/imagesTr/case{index}.nii.gz", encode_nifti(16, values))
        write_file(f"volumes/labelsTr/case{index}.nii.gz", encode_nifti(16, labels))
        write_file(f"squares/images/{index}.pgm", b"P5 16 16 255\n" + bytes(values[:256]))
        write_file(f"squares/masks/{index}.pgm", b"P5 16 16 255\n" + bytes(labels[:256]))
    for name in "book.txt", "chapters/1.txt", "chapters/2.txt":
        lines = [" ".join(rng.choices(VOCABULARY.split(), k=7)) + "\n" for _ in range(40)]
        write_file(name, "".join(lines).encode())
    merges = [["t", "h"], ["th", "e"], ["r", "e"], ["e", "r"], ["Ġ", "s"], ["Ġ", "r"]]
    tokens = [*"abcdefghijklmnopqrstuvwxyzĠĊ", *("".join(merge) for merge in merges)]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": byte_level | {"use_regex": True},
        "decoder": byte_level | {"use_regex": True},
        "model": {
            "type": "BPE",
            "vocab": {token: index for index, token in enumerate(tokens)},
            "merges": merges,
        },
    }
    write_file("bpe.json", json.dumps(tokenizer).encode())


def write_periodic_weights(path: Path, rng: random.Random) -> None:
    """Replace the weights file at `path` by one with its shapes and periodic values."""
    content = path.read_bytes()
    header = json.loads(content[8 : 8 + struct.unpack_from("<Q", content)[0]])
    del header["__metadata__"]
    data = bytearray()
    for key, tensor in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        shape = tensor["shape"]
        is_scale = len(shape) == 1 and key.endswith((".weight", ".running_var"))
        deviation = 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
        period = [is_scale + rng.gauss(0, deviation) for _ in range(WEIGHT_PERIOD)]
        count = math.prod(shape)
        data += (struct.pack(f"<{WEIGHT_PERIOD}f", *period) * count)[: 4 * count]
    encoded = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded + data)


def run_smolder(line: str) -> Any:
    command = [str(Path(sys.argv[1]).resolve()), *line.split(), "--json"]
    return json.loads(subprocess.check_output(command, cwd=WORK_DIRECTORY))


def write_run(name: str, rng: random.Random) -> dict[str, Any]:
    """Train the run called `name` for 3 steps, and return its scores now and after 6 steps."""
    data, flags = RUNS[name]
    train = f"train --device cpu --data {data} {flags} --schedule constant --lr 0.01"
    run_smolder(f"{train} --steps 1 --out scratch")
    write_periodic_weights(WORK_DIRECTORY / "scratch/model.safetensors", rng)
    start = f"--weights scratch/model.safetensors --freeze {FIRST_TRAINED_STAGE[flags.split()[1]]}"
    run_smolder(f"{train} {start} --steps 3 --out runs/{name}")
    shutil.rmtree(WORK_DIRECTORY / "scratch")
    shutil.copytree(WORK_DIRECTORY / "runs" / name, WORK_DIRECTORY / "scratch")
    resumed = run_smolder("train --resume scratch --device cpu --steps 6")
    shutil.rmtree(WORK_DIRECTORY / "scratch")
    latest, best = (
        run_smolder(f"eval runs/{name} --device cpu --data {data} {choice}")
        for choice in ("", "--best")
    )
    return {
        "data": data,
        "samples": latest["samples"],
        "loss": latest["loss"],
        "best_loss": best["loss"],
        "resumed_loss": resumed["val_loss"],
    }


def normalize_member(member: tarfile.TarInfo) -> tarfile.TarInfo:
    return member.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)


def main() -> None:
    rng = random.Random(0)
    WORK_DIRECTORY.mkdir()
    write_data(rng)
    expected = {"runs": {name: write_run(name, rng) for name in RUNS}}
    run_smolder("export runs/classifier --out classifier.safetensors")
    expected["predictions"] = {
        source: run_smolder(f"predict --device cpu {source} photos/dark/0.ppm")[0]["top"]
        for source in ("runs/classifier", "runs/compact --best")
    }
    write_file("expected.json", json.dumps(expected, indent=1).encode())
    with tarfile.open(Path(__file__).with_suffix(".tar.gz"), "w:gz") as archive:
        archive.add(WORK_DIRECTORY, ".", filter=normalize_member)
    shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main()
