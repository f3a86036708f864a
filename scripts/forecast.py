#!/usr/bin/env python3
"""Compare the forecast of `millrace doctor` with a measured run.

Flags that it does not know, such as --model-root and --drive, go to both commands.
"""

import argparse
import json
import random
import subprocess
from typing import Any

# Ordinary ones in every made-up vocabulary at K3's widths.
IDS = range(7000)


def output(command: list[str]) -> Any:
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", default="target/release/millrace")
    parser.add_argument("--tokens", type=int, default=32)
    options, flags = parser.parse_known_args()
    forecast = output([options.millrace, "doctor", "--json", *flags])["forecast"]
    ids = ",".join(map(str, random.Random(1).choices(IDS, k=forecast["prompt_tokens"])))
    run = [options.millrace, "run", "--json", "--draft", "off", "--max-new", str(options.tokens)]
    stats = output([*run, "--ids", ids, *flags])["stats"]
    pairs = {
        "Steady tok/s": (forecast["tokens_per_s"], stats["steady_tps"]),
        "Seconds for the prompt": (
            forecast["first_token_s"],
            forecast["prompt_tokens"] / stats["prefill_tps"],
        ),
    }
    print("| | Forecast | Measured | Error |\n|---|---|---|---|")
    for name, (modelled, measured) in pairs.items():
        print(f"| {name} | {modelled:.2f} | {measured:.2f} | {modelled / measured - 1:+.0%} |")
    reads = stats["prefill_expert_reads"]
    print(f"\nExperts read: {reads} for the prompt, and {stats['expert_reads'] - reads} after it.")


if __name__ == "__main__":
    main()
