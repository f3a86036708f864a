#!/usr/bin/env python3
"""Runs `millrace batch` or `classify` as shards on a Ray cluster, and merges them.

    scripts/ray_job.py --output results.jsonl -- batch requests.jsonl --model-root /models/k3

Start each machine that has millrace and the model with `ray start --resources='{"millrace": 1}'`.
On a Mac, set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1 for that command.
The input and the results travel through Ray, so the machines need no shared disk.
"""

import argparse
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# On a Mac, Ray otherwise keeps to loopback. It reads this when it is imported.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1")

import ray

SOME_FAILED = 3
# What differs between the receipts of one job's shards.
OWN_FIELDS = {"shard", "results_sha256", "items", "failed", "version"}
# Ends the shard when the worker that holds the other end of its stdin dies.
TETHER = 'exec 3<&0; "$@" & job=$!; (cat <&3; kill $job) >/dev/null 2>&1 & wait $job'
# On Linux, Ray kills a worker once the machine uses this share of its memory.
DEFAULT_KILL_SHARE = 0.95
# The share of memory left below that, for Ray's own processes to grow into.
MARGIN_SHARE = 0.02
# Ray takes a container's limit for the size of the machine.
CONTAINER_LIMITS = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"]


@dataclass
class Shard:
    results: bytes
    receipt: dict[str, Any]


class ShardError(Exception):
    """millrace has ended without its output."""


def write_whole(path: Path, content: bytes) -> None:
    descriptor, part = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    os.replace(part, path)


def receipt_of(output: Path) -> Path:
    return Path(f"{output}.receipt.json")


def refusal_of(output: Path, words: list[str]) -> str | None:
    """Why the results cannot go to `output`, if so. Any of the job's words may name an input."""
    named = [*words, *(word.partition("=")[2] for word in words)]
    inputs = [name for name in named if os.path.isfile(name)]
    if not output.parent.is_dir():
        return f"there is no directory {output.parent}"
    for path in filter(Path.exists, [output, receipt_of(output)]):
        if not path.is_file():
            return f"{path} is not an ordinary file"
        if any(path.samefile(name) for name in inputs):
            return f"{path} is an input, which would be lost"
    return None


def is_as_written(output: Path) -> bool:
    """Whether the receipt beside `output` shows that a job wrote it, and that it is unchanged."""
    try:
        recorded = json.loads(receipt_of(output).read_bytes())["results_sha256"]
        return bool(recorded == hashlib.sha256(output.read_bytes()).hexdigest())
    except (OSError, ValueError, LookupError, TypeError):
        return False


def keep_aside(path: Path) -> None:
    """Renames `a.csv` to the first free one of `a.kept-1.csv`, `a.kept-2.csv` and so on."""
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in itertools.count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    path.rename(kept)
    print(f"ray_job: {path} is not an unchanged result, so it is kept as {kept}", file=sys.stderr)


def publish(output: Path, whole: Shard) -> None:
    """Replaces only a job's own results. Any other file in the way is first renamed."""
    if not is_as_written(output):
        for path in filter(os.path.lexists, [output, receipt_of(output)]):
            keep_aside(path)
    write_whole(output, whole.results)
    receipt = json.dumps(whole.receipt, indent=2, ensure_ascii=False) + "\n"
    write_whole(receipt_of(output), receipt.encode())


def total_memory_bytes() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [path.read_text().strip() for path in map(Path, CONTAINER_LIMITS) if path.exists()]
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory_bytes(millrace: str) -> int:
    words = [millrace, "doctor", "--runtime-only", "--json"]
    report = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout)
    return int(report["memory"]["usable_bytes"])


def memory_ceiling_bytes(free_bytes: int, total_bytes: int, kill_share: float) -> int:
    """The most that millrace may take before Ray would kill its worker."""
    ceiling = free_bytes - round((1 - kill_share + MARGIN_SHARE) * total_bytes)
    if ceiling <= 0:
        raise ShardError("a machine's memory is nearly full; close other programs there")
    return ceiling


def memory_flags(millrace: str, flags: list[str]) -> list[str]:
    """millrace's own default leaves at most 4 GiB free, too little for Ray on a large machine."""
    is_chosen = any(flag.partition("=")[0] == "--memory" for flag in flags)
    is_watched = sys.platform == "linux" and os.environ.get("RAY_memory_monitor_refresh_ms") != "0"
    if is_chosen or not is_watched:
        return []
    kill_share = float(os.environ.get("RAY_memory_usage_threshold", DEFAULT_KILL_SHARE))
    ceiling = memory_ceiling_bytes(free_memory_bytes(millrace), total_memory_bytes(), kill_share)
    return [f"--memory={ceiling}"]


def run_shard(options: argparse.Namespace, content: bytes, number: int) -> Shard:
    """Resumes from the journal that an earlier try left on this machine."""
    command, source, *flags = options.words
    key = hashlib.sha256(content + json.dumps(options.words).encode()).hexdigest()[:16]
    directory = options.work.expanduser() / f"{key}-{number}-of-{options.shards}"
    directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    copy = directory / f"input{Path(source).suffix}"
    output = directory / f"output{options.output.suffix}"
    write_whole(copy, content)
    words = [options.millrace, command, copy, *flags, "--output", output]
    words += ["--shard", f"{number}/{options.shards}"]
    words += memory_flags(options.millrace, flags)
    with subprocess.Popen(["sh", "-c", TETHER, "sh", *words], stdin=subprocess.PIPE) as process:
        status = process.wait()
    if status not in (0, SOME_FAILED):
        raise ShardError(f"shard {number} has ended with status {status}; its messages are above")
    return Shard(output.read_bytes(), json.loads(receipt_of(output).read_bytes()))


def merge(shards: list[Shard]) -> Shard:
    """The output and the receipt that one machine would have written."""
    first = shards[0].receipt
    for shard in shards:
        if hashlib.sha256(shard.results).hexdigest() != shard.receipt["results_sha256"]:
            raise ShardError(f"shard {shard.receipt['shard']} differs from its receipt")
        for key in first.keys() - OWN_FIELDS:
            if shard.receipt[key] != first[key]:
                raise ShardError(f"the machines differ in `{key}`; give them the same")
    header = first["header_bytes"]
    results = shards[0].results[:header] + b"".join(shard.results[header:] for shard in shards)
    sums = {key: sum(shard.receipt[key] for shard in shards) for key in ("items", "failed")}
    digest = hashlib.sha256(results).hexdigest()
    return Shard(results, first | sums | {"shard": "1/1", "results_sha256": digest})


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--address", default="auto", help="of the cluster")
    parser.add_argument("--shards", type=int, help="default: one for each machine")
    parser.add_argument("--retries", type=int, default=3, help="for each shard")
    parser.add_argument("--millrace", default="millrace", help="the program, on each machine")
    parser.add_argument(
        "--work", type=Path, default=Path("~/millrace-shards"), help="for journals, on each machine"
    )
    parser.add_argument("words", nargs="+", help="batch or classify, the input, and their flags")
    options = parser.parse_args()
    if len(options.words) < 2 or not Path(options.words[1]).is_file():
        parser.error("after --, give batch or classify, and then the input file")
    if options.output.suffix.lower() == ".xlsx":
        parser.error("workbooks cannot be joined.\nEnd the name of --output in .csv or .jsonl.")
    if refusal := refusal_of(options.output, options.words[1:]):
        parser.error(f"{refusal}.\nGive --output another name.")

    ray.init(address=options.address)
    machines = int(ray.cluster_resources().get("millrace", 0))
    if machines == 0:
        parser.error("""no machine was started with --resources='{"millrace": 1}'""")
    options.shards = options.shards or machines
    task = ray.remote(
        resources={"millrace": 1}, num_cpus=0, max_retries=options.retries, retry_exceptions=True
    )(run_shard)
    content = ray.put(Path(options.words[1]).read_bytes())
    try:
        numbers = range(1, options.shards + 1)
        pending = [task.remote(options, content, number) for number in numbers]
        # A shard that has failed for good does not cut the others short.
        ray.wait(pending, num_returns=len(pending))
        whole = merge(ray.get(pending))
        publish(options.output, whole)
    except (ShardError, OSError, ray.exceptions.RayError) as error:
        cause = getattr(error, "cause", error)
        print(f"ray_job: {cause}.\nThe same command resumes.", file=sys.stderr)
        return 1
    return SOME_FAILED if whole.receipt["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
