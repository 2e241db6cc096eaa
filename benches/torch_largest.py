"""The largest batch that eager PyTorch trains in bf16 within each budget, as a line of JSON.

Only what it allocates counts, and not what its allocator holds beyond that.
"""

import argparse
import json

import torch
from cases import LARGEST_MODES
from torch_workloads import Workload, add_workload_flags

PARTS = 500


def peak(work: Workload, batch: int) -> int:
    work.draw(batch)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    work.step()
    return int(torch.cuda.max_memory_allocated())


def largest(work: Workload, budget: int, peaks: dict[int, int]) -> int:
    """Memory is nearly affine in the batch, so a line through the two nearest `peaks` lands close.

    Each new batch size costs seconds in cuDNN's search, so the tries are added to them. The
    allocator's rounding blurs the line, so a batch of thousands is found to one part in `PARTS`.
    """
    while True:
        fitting = max((batch for batch, used in peaks.items() if used <= budget), default=0)
        too_many = min((batch for batch in peaks if batch > fitting), default=2**31)
        step = max(1, fitting // PARTS)
        if fitting + step >= too_many:
            return fitting
        near, other = sorted(peaks, key=lambda batch: abs(peaks[batch] - budget))[:2]
        slope = (peaks[near] - peaks[other]) / (near - other)
        guess = near + int((budget - peaks[near]) // slope) if slope > 0 else 2 * fitting
        batch = max(fitting + step, min(guess, too_many - step, 16 * max(peaks)))
        peaks[batch] = peak(work, batch)


def search(args: argparse.Namespace) -> dict[int, int]:
    work = Workload(args, args.mode)
    # The first step makes the optimiser's state.
    work.step()
    peaks = {batch: peak(work, batch) for batch in (args.batch_size, 2 * args.batch_size)}
    return {gib: largest(work, gib << 30, peaks) for gib in args.gib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_workload_flags(parser)
    parser.add_argument("--gib", type=int, nargs="+", required=True)
    parser.add_argument("--mode", choices=LARGEST_MODES, required=True)
    args = parser.parse_args()
    print(json.dumps(search(args)))


if __name__ == "__main__":
    main()
