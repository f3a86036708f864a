#!/usr/bin/env python3
"""Measure millrace beside llama.cpp on the `slice` checkpoint, in turns, and print a table.

Needs Linux and 24 GB of memory. docs/performance.md says how to make the two models.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

LONG_PROMPT = 512
SHORT_PROMPT = 8
DECODE_STEPS = 32
FREE_BYTES = 9 * 10**9
CEILING_BYTES = 8 * 10**9


@dataclass
class Run:
    stats: dict[str, float]
    peak_bytes: int

    @property
    def decode_reads(self) -> float:
        return self.stats["expert_reads"] - self.stats["prefill_expert_reads"]


@dataclass
class Round:
    in_memory: Run
    streamed: Run
    streamed_prompt: Run
    peer_prompt: float
    peer_in_memory: float
    peer_streamed: float


def run_json(command: list[str]) -> tuple[Any, int]:
    """The command's JSON output, and its peak resident bytes."""
    print("+", " ".join(word[:60] for word in command), file=sys.stderr)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed; its messages are above")
    return json.loads(output), usage.ru_maxrss * 1024


def millrace(options: argparse.Namespace, prompt: int, seed: int, *flags: str) -> Run:
    config = json.loads((options.model / "config.json").read_text())
    ordinary_ids = range(config["text_config"]["vocab_size"] - 256)
    ids = ",".join(map(str, random.Random(seed).choices(ordinary_ids, k=prompt)))
    command = [str(options.millrace), "run", "--model-root", str(options.model), "--json"]
    command += ["--device", "cpu", "--draft", "off"]
    command += ["--threads", str(options.threads), "--max-new", str(DECODE_STEPS + 1)]
    result, peak_bytes = run_json([*command, *flags, "--ids", ids])
    return Run(result["stats"], peak_bytes)


def peer(options: argparse.Namespace, prompt: int, repack: bool) -> list[float]:
    """Tokens a second: for the prompt if there is one, then for decoding."""
    command = [str(options.llama_bench), "-m", str(options.gguf), "-o", "json", "-r", "1"]
    command += ["-t", str(options.threads), "-p", str(prompt), "-n", str(DECODE_STEPS)]
    results, _ = run_json([*command, "--repack", str(int(repack))])
    return [result["avg_ts"] for result in results]


def available_bytes() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(fields["MemAvailable"].split()[0]) * 1024


def hold_memory(held: Event) -> None:
    size = max(available_bytes() - FREE_BYTES, mmap.PAGESIZE)
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        held.set()
        time.sleep(24 * 3600)


@contextmanager
def little_memory() -> Iterator[None]:
    """Another process holds all but FREE_BYTES."""
    held = multiprocessing.Event()
    holder = multiprocessing.Process(target=hold_memory, args=(held,), daemon=True)
    holder.start()
    try:
        if not held.wait(600):
            sys.exit("could not take the spare memory")
        yield
    finally:
        holder.terminate()
        holder.join()


def measure(options: argparse.Namespace, seed: int) -> Round:
    prompt_repacked, decode_repacked = peer(options, LONG_PROMPT, repack=True)
    # So long a prompt brings every expert into memory for the decoding after it.
    in_memory = millrace(options, LONG_PROMPT, seed)
    prompt_plain, decode_plain = peer(options, LONG_PROMPT, repack=False)
    ceiling = ["--memory", str(CEILING_BYTES)]
    with little_memory():
        streamed_prompt = millrace(options, LONG_PROMPT, seed, *ceiling)
        streamed = millrace(options, SHORT_PROMPT, seed, *ceiling)
        # Repacking copies the weights, which then would not fit.
        (peer_streamed,) = peer(options, 0, repack=False)
    best_prompt = max(prompt_repacked, prompt_plain)
    best_decode = max(decode_repacked, decode_plain)
    return Round(in_memory, streamed, streamed_prompt, best_prompt, best_decode, peer_streamed)


def spread(values: list[float], digits: int) -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f}–{high:.{digits}f})"


def report(rounds: list[Round]) -> None:
    pairs = {
        "Decode, all experts in memory": [
            (r.in_memory.stats["steady_tps"], r.peer_in_memory) for r in rounds
        ],
        "Decode, 9 GB free": [(r.streamed.stats["steady_tps"], r.peer_streamed) for r in rounds],
        "512-token prompt, cold cache": [
            (r.in_memory.stats["prefill_tps"], r.peer_prompt) for r in rounds
        ],
        "The same with `--memory 8GB`": [
            (r.streamed_prompt.stats["prefill_tps"], r.peer_prompt) for r in rounds
        ],
    }
    print("| tok/s: median (range) | millrace | llama.cpp | Ratio |\n|---|---|---|---|")
    for name, rates in pairs.items():
        columns = zip(*[(ours, theirs, ours / theirs) for ours, theirs in rates], strict=True)
        print(f"| {name} |", " | ".join(spread(list(column), 2) for column in columns), "|")

    capped = [run for r in rounds for run in (r.streamed, r.streamed_prompt)]
    prompts = [run for r in rounds for run in (r.in_memory, r.streamed_prompt)]
    figures = {
        "Expert reads for the prompt": ([run.stats["prefill_expert_reads"] for run in prompts], 0),
        "Expert reads a token, in memory": (
            [r.in_memory.decode_reads / DECODE_STEPS for r in rounds],
            1,
        ),
        "Expert reads a token, 9 GB free": (
            [r.streamed.decode_reads / DECODE_STEPS for r in rounds],
            1,
        ),
        "Peak resident GB with `--memory 8GB`": ([run.peak_bytes / 1e9 for run in capped], 2),
        "Seconds to load, all memory": ([r.in_memory.stats["load_s"] for r in rounds], 1),
        "Seconds to load, `--memory 8GB`": ([run.stats["load_s"] for run in capped], 1),
    }
    print("\n| millrace | Median (range) |\n|---|---|")
    for name, (values, digits) in figures.items():
        print(f"| {name} | {spread(values, digits)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="the slice checkpoint")
    parser.add_argument("--gguf", type=Path, required=True, help="the same, converted with Q8_0")
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--millrace", type=Path, default=Path("target/release/millrace"))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    for path in (
        options.model / "config.json",
        options.gguf,
        options.llama_bench,
        options.millrace,
    ):
        if not path.exists():
            parser.error(f"{path} does not exist; docs/performance.md says how to make it")
    # The first start makes the int8 trunk, which no round should pay for.
    millrace(options, 1, 0, "--memory", str(CEILING_BYTES))
    report([measure(options, seed) for seed in range(1, options.rounds + 1)])


if __name__ == "__main__":
    main()
