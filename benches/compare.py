"""Runs Smolder and PyTorch on the same card, and writes a page of their ratios, with a plot.

This takes an NVIDIA card with nothing else on it, torch, timm and matplotlib. Results are added to
results.jsonl in the output folder, where a later one replaces an earlier one of the same row.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import page
from cases import LARGEST_MODES, WORKLOADS, Case, Row, rows
from commands import HERE, Result, add_binary_flag, attempt, binary

SUITES = ["targets", "paths", "width", "tenfold", "crate", "largest", "cpu"]
LARGEST_IN_GIB = [4, 8, 11]
# Under half, since on the CPU a budget leaves out the rest of the process.
CPU_SHARE = 0.45


def torch_results(
    runs: Iterable[tuple[Case, str]], jobs: int, quiet: Callable[[], object]
) -> dict[tuple[Case, str], Result]:
    """So many processes start and compile side by side, and take turns once the card is `quiet`."""
    results, todo = {}, list(dict.fromkeys(runs))
    for some in (todo[start : start + jobs] for start in range(0, len(todo), jobs)):
        script, pipe = [sys.executable, str(HERE / "torch_step.py"), "--wait"], subprocess.PIPE
        with ExitStack() as stack:
            commands = [[*script, f"--mode={mode}", *case.flags()] for case, mode in some]
            started = [subprocess.Popen(c, stdin=pipe, stdout=pipe, text=True) for c in commands]
            for process in map(stack.enter_context, started):
                next(process.stdout or iter([]), None)
            quiet()
            for run, process in zip(some, started, strict=True):
                assert process.stdin and process.stdout
                process.stdin.close()
                results[run] = json.loads(process.stdout.readline() or '{"error": "failed"}')
    return results


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.file = args, args.out / "results.jsonl"

    def record(self, result: Result) -> None:
        print(page.summary(result), file=sys.stderr, flush=True)
        with self.file.open("a") as file:
            print(json.dumps(result), file=file)

    def smolder(self, verb: str, row: Row, budget: int | None, *extra: str) -> Result:
        memory = [f"{budget}MiB"] if budget else []
        if row.example:
            sizes = row.flags or map(str, [row.case.model, row.case.batch, row.case.size])
            return attempt([*binary(self.args, row.example), *sizes, *memory])
        # PyTorch's models have no dropout.
        flags = [*row.case.flags(), *row.flags, *(f"--memory={size}" for size in memory)]
        return attempt([*binary(self.args), verb, "--json", "--no-dropout", *flags, *extra])

    def within(self, row: Row, budget: int | None) -> Result:
        """Where the budget is too small, the run takes the least that it needs."""
        rounds = f"--rounds={1 if row.mode == 'cpu' else 3}"
        result = self.smolder("bench", row, budget, rounds)
        if "error" in result and budget and not row.example:
            least = self.smolder("plan", row, budget).get("min_mib", 0)
            return self.smolder("bench", row, least, rounds) if least > budget else result
        return result

    def compile(self, row: Row) -> Result:
        """A small batch needs nearly the same kernels, and leaves room for the others."""
        small = replace(row, case=replace(row.case, batch=2))
        return self.smolder("bench", row if row.table == "default" else small, None, "--rounds=1")

    def compile_kernels(self, todo: list[Row]) -> dict[Row, Result]:
        """Runs that share the card would misjudge cuDNN's engines, so their choices are dropped."""
        todo = [row for row in todo if row.mode != "cpu"]
        with ThreadPoolExecutor(max(1, self.args.jobs // 2)) as pool:
            results = pool.map(self.compile, todo)
        for file in Path(os.environ["XDG_CACHE_HOME"], "smolder").glob("engines-*"):
            file.unlink()
        return dict(zip(todo, results, strict=True))

    def steps(self, todo: list[Row]) -> None:
        cold = self.compile_kernels([row for row in todo if row.table == "default"])
        others = [row for row in todo if row.table not in ("default", "fast")]
        with ThreadPoolExecutor() as pool:
            compiled = pool.submit(self.compile_kernels, others)
            runs = [(row.case, row.mode) for row in todo]
            theirs = torch_results(runs, self.args.jobs, compiled.result)
        for row in todo:
            torch = theirs[row.case, row.mode]
            half = int(torch.get("peak_mib", 0) / 2) if row.halves else None
            if row.mode == "cpu":
                half = int(torch.get("process_mib", 0) * CPU_SHARE)
            ours = self.within(row, half)
            ours["cold_first_step_s"] = cold.get(row, {}).get("first_step_s")
            self.record({**asdict(row), "budget_mib": half, "smolder": ours, "torch": torch})

    def largest_batch(self, case: Case, gib: int) -> int | str:
        """What `plan` names, once it has trained."""
        plan = self.smolder("plan", Row("largest", case, ""), gib * 1024)
        fullest = Row("largest", replace(case, batch=plan.get("max_batch_size", 0)), "")
        run = self.smolder("bench", fullest, gib * 1024, "--rounds=1")
        return int(run["batch_size"]) if "batch_size" in run else str(run["error"])

    def largest_of(self, case: Case, pool: Executor) -> Result:
        script = [sys.executable, str(HERE / "torch_largest.py"), *case.flags()]
        script += ["--gib", *map(str, LARGEST_IN_GIB)]
        theirs = pool.map(attempt, [[*script, f"--mode={mode}"] for mode in LARGEST_MODES])
        ours = pool.map(lambda gib: self.largest_batch(case, gib), LARGEST_IN_GIB)
        return {
            **asdict(Row("largest", case, "")),
            "smolder": dict(zip(LARGEST_IN_GIB, ours, strict=True)),
            "torch": dict(zip(LARGEST_MODES, theirs, strict=True)),
        }

    def largest(self, cases: list[Case]) -> None:
        """Nothing is timed, so runs can share the card. A slow model holds up no other's row."""
        with ThreadPoolExecutor(self.args.jobs) as pool, ThreadPoolExecutor(len(cases)) as waiters:
            for row in as_completed(waiters.submit(self.largest_of, case, pool) for case in cases):
                self.record(row.result())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--model", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--table", nargs="+", choices=page.TABLES, default=list(page.TABLES))
    parser.add_argument("--out", type=Path, default=Path("comparison"))
    parser.add_argument("--jobs", type=int, default=1, help="runs that fit the card together")
    add_binary_flag(parser)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    comparison, workloads = Comparison(args), [WORKLOADS[model] for model in args.model]

    with TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"
        on_card = [suite for suite in args.suite if suite not in ("largest", "cpu")]
        todo = (row for suite in on_card for row in rows(suite, workloads))
        comparison.steps([row for row in todo if row.table in args.table])
        if "largest" in args.suite:
            comparison.largest([workload.case for workload in workloads])
        if "cpu" in args.suite:
            comparison.steps(rows("cpu", workloads))
    page.write(comparison.file, args.out)


if __name__ == "__main__":
    main()
