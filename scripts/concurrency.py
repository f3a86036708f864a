#!/usr/bin/env python3
"""Measure `serve` on 16 requests, one after another and all at once, each way on a fresh server."""

import argparse
import json
import random
import re
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

REQUESTS = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 32


def fetch(url: str, body: Any = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data) as response:
        return json.load(response)


def complete(url: str, prompt: list[int]) -> str:
    reply = fetch(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": NEW_TOKENS})
    return str(reply["choices"][0]["text"])


def measure(options: argparse.Namespace, seed: int, clients: int) -> tuple[float, int, list[str]]:
    """The seconds that all requests took, the bytes read for them, and their answers."""
    prompts = [
        random.Random(REQUESTS * seed + index).choices(range(256), k=PROMPT_TOKENS)
        for index in range(REQUESTS)
    ]
    command = [str(options.millrace), "serve", f"--model-root={options.model}", "--port=0"]
    command += [f"--memory={options.memory}", "--states=off"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        for line in server.stderr:
            print(line, end="", file=sys.stderr)
            if found := re.search(r"listening on (http://\S+),", line):
                break
        else:
            sys.exit("the server did not start; its messages are above")
        threading.Thread(target=server.stderr.read, daemon=True).start()
        try:
            started = time.monotonic()
            with ThreadPoolExecutor(clients) as pool:
                answers = list(pool.map(complete, [found[1]] * REQUESTS, prompts))
            seconds = time.monotonic() - started
            read = sum(drive["bytes"] for drive in fetch(f"{found[1]}/status")["drives"])
        finally:
            server.terminate()
            server.wait()
    return seconds, read, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="the slice checkpoint")
    parser.add_argument("--millrace", type=Path, default=Path("target/release/millrace"))
    parser.add_argument("--memory", default="8GB")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    print("| In turn | At once | Sooner | Of the bytes |\n|---|---|---|---|")
    for seed in range(options.rounds):
        serial, together = (measure(options, seed, clients) for clients in (1, REQUESTS))
        if serial[2] != together[2]:
            sys.exit("the answers differ")
        costs = [f"{seconds:.0f} s, {read / 1e9:.0f} GB" for seconds, read, _ in (serial, together)]
        ratios = [f"{serial[0] / together[0]:.2f} ×", f"{100 * together[1] / serial[1]:.0f} %"]
        print("|", " | ".join(costs + ratios), "|", flush=True)


if __name__ == "__main__":
    main()
