#!/usr/bin/env python3
"""Runs `millrace batch` or `classify` as shards on a Ray cluster, and merges them.

    scripts/ray_job.py --output results.jsonl -- batch requests.jsonl --model-root /models/k3

Start each machine that has millrace and the model with `ray start --resources='{"millrace": 1}'`.
The input and the results travel through Ray, so the machines need no shared disk.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

SOME_FAILED = 3
# What differs between the receipts of one job's shards.
OWN_FIELDS = {"shard", "results_sha256", "items", "failed", "version"}
# Ends the shard when the worker that holds the other end of its stdin dies.
TETHER = 'exec 3<&0; "$@" & job=$!; (cat <&3; kill $job) >/dev/null 2>&1 & wait $job'


@dataclass
class Shard:
    results: bytes
    receipt: dict[str, Any]


class ShardError(Exception):
    """millrace has ended without its output."""


def write_whole(path: Path, content: bytes) -> None:
    part = path.with_name(f".{path.name}.{os.getpid()}")
    with open(part, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    part.replace(path)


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
    with subprocess.Popen(["sh", "-c", TETHER, "sh", *words], stdin=subprocess.PIPE) as process:
        status = process.wait()
    if status not in (0, SOME_FAILED):
        raise ShardError(f"shard {number} has ended with status {status}; its messages are above")
    return Shard(output.read_bytes(), json.loads(Path(f"{output}.receipt.json").read_bytes()))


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
    if options.output.resolve() == Path(options.words[1]).resolve():
        parser.error("--output is the input, which would be lost")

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
    except (ShardError, ray.exceptions.RayError) as error:
        cause = getattr(error, "cause", error)
        print(f"ray_job: {cause}.\nThe same command resumes.", file=sys.stderr)
        return 1
    write_whole(options.output, whole.results)
    receipt = json.dumps(whole.receipt, indent=2, ensure_ascii=False) + "\n"
    write_whole(Path(f"{options.output}.receipt.json"), receipt.encode())
    return SOME_FAILED if whole.receipt["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
