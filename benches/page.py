"""Writes results.md and memory-time.svg from the results that compare.py has collected."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import plot
from cases import LARGEST_MODES, WORKLOADS, Case
from commands import Result

HEAD = """# Results beside PyTorch

![Step time against memory](memory-time.svg)

`python benches/compare.py` measures these and writes this page. \
[Benchmarks](benchmarks.md) gives the method, and training from JPEGs. \
A cell is Smolder / PyTorch, with their ratio, which is **bold** where it misses its aim."""
HALF = "in half of its memory"
COMPILED = f"Against compiled PyTorch as one CUDA graph, {HALF}"
LEAN = f"The same with checkpoints, {HALF}, with `--compact-state`"
F32 = f"Against eager PyTorch in f32, {HALF}"
# The title, the suite, the rival, and the aim for the ratio of times.
TABLES = {
    "fast": ("Fast", "targets", COMPILED, 1),
    "lean": ("Lean", "targets", LEAN, 1),
    "f32": ("f32", "targets", F32, 1),
    "default": (
        "No budget",
        "targets",
        "Against eager PyTorch in bf16. First steps aim at 20 and 5 s",
        1,
    ),
    "wgpu": ("wgpu", "paths", f"In f32 against eager PyTorch on CUDA, {HALF}", 3),
    "no-cudnn": (
        "CUDA without cuDNN",
        "paths",
        "Against Smolder with it, both in the Fast budget",
        3,
    ),
    "untuned": ("Shapes nobody tuned for", "width", COMPILED, 1),
    "untuned-lean": ("Those shapes, Lean", "width", LEAN, 1),
    "untuned-f32": ("Those shapes in f32", "width", F32, 1),
    "tenfold": (
        "Ten times the work",
        "tenfold",
        "Against eager PyTorch in bf16, with no budget",
        1,
    ),
    "crate": ("Through the crates", "crate", f"`examples/bench.rs` against eager bf16, {HALF}", 1),
    "own": ("A model of your own", "crate", "`examples/transformer/` against eager PyTorch", 1.5),
    "cpu": ("CPU", "cpu", f"Against eager PyTorch on the same cores, {HALF}", 1.5),
}


def figure(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 3 else 2}f}"


def pair(result: Result, key: str, aim: float | None = None) -> str:
    ours, theirs = result["smolder"].get(key), result["torch"].get(key)
    if not (ours and theirs):
        return " / ".join(figure(value) if value else "-" for value in (ours, theirs))
    ratio = f"{ours / theirs:.2f}"
    misses = aim is not None and float(ratio) > aim
    return f"{figure(ours)} / {figure(theirs)} = " + (f"**{ratio}**" if misses else ratio)


def label(result: Result) -> list[str]:
    case = Case(**result["case"])
    name = " ".join(result["flags"]) if result["table"] == "own" else case.model
    return [f"`{name}`", case.shape_of("N" if result["table"] == "largest" else case.batch)]


def summary(result: Result) -> str:
    """One line, for the terminal."""
    if result["table"] == "largest":
        return f"largest {label(result)[0]} {result['smolder']} {result['torch']}"
    errors = [result[side].get("error", "") for side in ("smolder", "torch")]
    figures = f"{pair(result, 'ms')} ms, {pair(result, 'peak_mib')} MiB"
    return " ".join([result["table"], *label(result), figures, *errors]).strip()


def table(results: list[Result], columns: dict[str, Callable[[Result], str]]) -> str:
    lines = [["Model", "Batch", *columns], ["---"] * (2 + len(columns))]
    lines += [[*label(r), *(cell(r) for cell in columns.values())] for r in results]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def step_table(name: str, results: list[Result], aim: float) -> str:
    columns: dict[str, Callable[[Result], str]] = {"Step, ms": lambda r: pair(r, "ms", aim)}
    if name != "cpu":
        columns["Peak, MiB"] = lambda r: pair(r, "peak_mib", 0.5 if r["halves"] else None)
    if name in ("fast", "lean", "f32", "default", "cpu"):
        half = 0.5 if name == "cpu" else None
        columns["Whole process, MiB"] = lambda r: pair(r, "process_mib", half)
    if name == "default":
        columns["Evaluation, ms"] = inference
        columns["First step, s: empty cache, full cache"] = first_steps
    return table(results, columns)


def inference(result: Result) -> str:
    predicts = result["smolder"].get("predict_ms")
    prediction = f", predicting {pair(result, 'predict_ms', 1)}" if predicts else ""
    return pair(result, "eval_ms", 1) + prediction


def first_steps(result: Result) -> str:
    aims = {"cold_first_step_s": 20, "first_step_s": 5}
    times = [(result["smolder"].get(key) or 0, aim) for key, aim in aims.items()]
    return ", ".join(f"**{time:.1f}**" if time > aim else f"{time:.1f}" for time, aim in times)


def largest_table(results: list[Result]) -> str:
    def column(gib: str) -> Callable[[Result], str]:
        def cell(result: Result) -> str:
            modes = [result["torch"].get(mode, {}) for mode in LARGEST_MODES]
            return " / ".join(str(side.get(gib, "-")) for side in [result["smolder"], *modes])

        return cell

    return table(results, {f"{gib} GiB": column(gib) for gib in results[0]["smolder"]})


def sections(results: list[Result]) -> Iterator[str]:
    def rows(name: str) -> list[Result]:
        return [result for result in results if result["table"] == name]

    with_cudnn = {json.dumps(result["case"]): result["smolder"] for result in rows("fast")}

    def beside_cudnn(result: Result) -> Result:
        """Both sides have the same budget, so half the memory is no aim."""
        return result | {"torch": with_cudnn.get(json.dumps(result["case"]), {}), "halves": False}

    for name, (title, suite, rival, aim) in TABLES.items():
        if some := rows(name):
            device = next((r["torch"]["device"] for r in some if "device" in r["torch"]), "")
            if name == "no-cudnn":
                some = list(map(beside_cudnn, some))
            yield f"## {title}\n\n{rival}. The aim is a ratio of times up to {aim}."
            yield f"`--suite {suite}`, on {device}."
            yield step_table(name, some, aim)
    if some := rows("largest"):
        yield "## The largest batch"
        yield "N in bf16, for Smolder / eager PyTorch / that with checkpoints. `--suite largest`."
        yield largest_table(sorted(some, key=lambda r: list(WORKLOADS).index(r["case"]["model"])))


def write(file: Path, folder: Path) -> None:
    lines = map(json.loads, file.read_text().splitlines())
    results = list({json.dumps([r["table"], r["case"], r["flags"]]): r for r in lines}.values())
    text = "\n\n".join([HEAD, *sections(results)]) + "\n"
    (folder / "results.md").write_text(text, encoding="utf-8")
    plot.draw(results, folder / "memory-time.svg")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs"))
    args = parser.parse_args()
    write(args.results, args.out)
