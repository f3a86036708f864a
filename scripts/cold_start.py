#!/usr/bin/env python3
"""Measure how near a start comes to the disk's rate, from the process to its first token.

Needs Linux, and a model whose int8 trunk lies beside it.
"""

import argparse
import json
import mmap
import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

THREADS = 8
PIECE_BYTES = 4 << 20


def read_pieces(pieces: list[tuple[Path, int]]) -> int:
    buffer, total = mmap.mmap(-1, PIECE_BYTES, flags=mmap.MAP_PRIVATE), 0
    buffer.madvise(mmap.MADV_HUGEPAGE)
    for path, offset in pieces:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
        total += os.preadv(descriptor, [buffer], offset)
        os.close(descriptor)
    return total


def disk_rate(files: list[Path]) -> float:
    """Bytes a second, of direct reads that do nothing with them."""
    pieces = [(path, at) for path in files for at in range(0, path.stat().st_size, PIECE_BYTES)]
    with ThreadPoolExecutor(THREADS) as pool:
        started = time.monotonic()
        total = sum(pool.map(read_pieces, [pieces[first::THREADS] for first in range(THREADS)]))
        return total / (time.monotonic() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--millrace", default="target/release/millrace")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    command = [options.millrace, "run", "--model-root", options.model, "--json", "--device", "cpu"]
    command += ["--draft", "off", "--ids", "1", "--max-new", "1"]
    # The first start may have to make the int8 trunk.
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    files, shares = list((options.model / "millrace/trunk-int8").iterdir()), []
    for _ in range(options.rounds):
        stats = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["stats"]
        read = sum(path.stat().st_size for path in files) + stats["expert_bytes"]
        seconds, disk = 1 / stats["inclusive_tps"], disk_rate(files)
        shares.append(read / seconds / disk)
        print(f"{read / 1e9:.2f} GB in {seconds:.2f} s; the disk reads {disk / 1e9:.2f} GB/s")
    median = statistics.median(shares)
    print(f"Of the disk's rate: {median:.0%} ({min(shares):.0%} to {max(shares):.0%})")


if __name__ == "__main__":
    main()
