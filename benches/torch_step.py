"""PyTorch's step time and peak memory for one model in one mode, as a line of JSON."""

import argparse
import gc
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from commands import Result
from torch_workloads import MIB, MODES, UNETS, Workload, add_workload_flags


def milliseconds(work: Callable[[], None], rounds: int, repeats: int) -> float:
    """The median of the rounds, after one to warm up."""
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3 / repeats)
    return statistics.median(times[1:])


def process_mib() -> int | None:
    """As the driver sees it, unless a container hides which process this is."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(query, text=True).splitlines()
    sizes = dict(line.split(", ") for line in lines)
    size = sizes.get(str(os.getpid()), "")
    return int(size) if size.isdigit() else None


def warm_up(work: Workload) -> None:
    milliseconds(work.step, 1, 1)
    gc.collect()
    torch.cuda.empty_cache()


def on_card(work: Workload) -> Result:
    warm_up(work)
    torch.cuda.reset_peak_memory_stats()
    step = work.step
    if "graph" in work.flags:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            step()
        step = graph.replay
    result = {
        "ms": milliseconds(step, 3, 5),
        "peak_mib": torch.cuda.max_memory_allocated() / MIB,
        "process_mib": process_mib(),
        "device": f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}",
    }
    if work.flags == {"bf16"}:
        work.model.eval()
        result["eval_ms"] = milliseconds(work.evaluate, 3, 5)
        if work.name in UNETS:
            result["predict_ms"] = milliseconds(work.predict, 3, 5)
    return result


def on_cpu(work: Workload) -> Result:
    return {
        "ms": milliseconds(work.step, 1, 1),
        "process_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "device": f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mode", choices=MODES, required=True)
    add_workload_flags(parser)
    wait = "print a line when ready, and measure once standard input ends"
    parser.add_argument("--wait", action="store_true", help=wait)
    args, start = parser.parse_args(), time.perf_counter()
    if args.mode != "cpu":
        # One stream throughout, since each costs a cuBLAS workspace.
        torch.cuda.set_stream(torch.cuda.Stream())
    work = Workload(args, args.mode)
    if args.mode != "cpu":
        # Loading the libraries needs no large batch, for which the card may have no room yet.
        work.draw(args.batch_size if "compile" in work.flags else 2)
        warm_up(work)
    ready = time.perf_counter() - start
    if args.wait:
        print(flush=True)
        sys.stdin.read()
    work.draw(args.batch_size)
    result = on_cpu(work) if args.mode == "cpu" else on_card(work)
    print(json.dumps({**result, "ready_s": ready}), flush=True)
    # Shutting down the compiler's workers takes longer than the measurement.
    os._exit(0)


if __name__ == "__main__":
    main()
