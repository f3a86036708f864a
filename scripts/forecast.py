#!/usr/bin/env python3
"""Compare the forecast of `millrace doctor` with a measured run.

Flags that it does not know, such as --model-root and --drive, go to both commands.
"""

import argparse
import json
import random
import statistics
import subprocess
from typing import Any

# Ordinary ones in every made-up vocabulary at K3's widths.
IDS = range(7000)


def output(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compare(millrace: str, tokens: int, flags: list[str]) -> dict[str, tuple[float, float]]:
    """Each figure as forecast, and as measured."""
    forecast = output([millrace, "doctor", "--json", *flags])["forecast"]
    ids = ",".join(map(str, random.Random(1).choices(IDS, k=forecast["prompt_tokens"])))
    run = [millrace, "run", "--json", "--draft", "off", "--max-new", str(tokens)]
    stats = output([*run, "--ids", ids, *flags])["stats"]
    return {
        "Steady tok/s": (forecast["tokens_per_s"], stats["steady_tps"]),
        "Seconds for the prompt": (
            forecast["first_token_s"],
            forecast["prompt_tokens"] / stats["prefill_tps"],
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", default="target/release/millrace")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    options, flags = parser.parse_known_args()
    rounds = [compare(options.millrace, options.tokens, flags) for _ in range(options.rounds)]
    print(f"| Median of {len(rounds)} | Forecast | Measured | Error (range) |\n|---|---|---|---|")
    for name in rounds[0]:
        pairs = [figures[name] for figures in rounds]
        modelled, measured = (statistics.median(column) for column in zip(*pairs, strict=True))
        errors = [forecast / found - 1 for forecast, found in pairs]
        spread = f"{statistics.median(errors):+.0%} ({min(errors):+.0%} to {max(errors):+.0%})"
        print(f"| {name} | {modelled:.3g} | {measured:.3g} | {spread} |")


if __name__ == "__main__":
    main()
