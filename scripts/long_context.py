#!/usr/bin/env python3
"""Measure what long prompts cost in time and in memory, on made-up models. Needs Linux.

Time is taken on one KDA and one MLA layer at K3's attention widths. Memory is taken on 24 MLA
layers that store what K3's store for a position, but have one head so that they run quickly.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SLICE = Path(__file__).parents[1] / "src/checkpoint/synth/presets/slice.config.json"
LENGTHS = (1024, 10240, 32768)
# All passes are equally wide, so that only the positions differ between runs.
PASS_ROWS = 1024
NARROW = {"vocab_size": 512, "intermediate_size": 64, "first_k_dense_replace": 99}
INDEXER = {"index_topk": 2048, "index_num_heads": 1, "index_head_dim": 128}


def shape(mla: range, layers: int, **changes: Any) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(SLICE.read_text())
    text = config["text_config"]
    text |= NARROW | changes | {"num_hidden_layers": layers}
    kda = [layer for layer in range(1, layers + 1) if layer not in mla]
    text["linear_attn_config"] |= {"full_attn_layers": list(mla), "kda_layers": kda}
    return config


def shapes() -> dict[str, tuple[dict[str, Any], tuple[int, ...]]]:
    mla = range(1, 25)
    one_head = {"hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
    indexed = INDEXER | {"dsa_layers": list(mla)}
    return {
        "One KDA and one MLA layer at real widths": (shape(range(2, 3), 2), LENGTHS),
        "K3's 24 MLA caches": (shape(mla, 24, **one_head), LENGTHS[:2]),
        "K3.1's, with the indexer": (shape(mla, 24, dsa_config=indexed, **one_head), LENGTHS[:2]),
    }


def measure(binary: Path, model: Path, length: int) -> tuple[dict[str, Any], int]:
    """A run's statistics, and its peak resident bytes."""
    prompt = model / "prompt.txt"
    # In this vocabulary a byte is a token.
    prompt.write_text("".join(random.Random(1).choices("abcdefghij ", k=length)))
    command = [str(binary), "run", f"--model-root={model}", f"--prompt-file={prompt}", "--json"]
    command += ["--max-new=9", f"--pass-rows={PASS_ROWS}", "--logit-bias=97=100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("millrace failed; its messages are above")
    return json.loads(output)["stats"], usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", type=Path, default=Path("target/release/millrace"))
    parser.add_argument("--only", default="", help="the models whose names have this")
    options = parser.parse_args()
    binary = options.millrace
    print("| Model | Tokens | Prompt, s | A new token, ms | Peak MB | KB a further position |")
    print("|---|---|---|---|---|---|")
    for name, (config, lengths) in shapes().items():
        if options.only not in name:
            continue
        with tempfile.TemporaryDirectory() as directory:
            source, model = Path(directory) / "config.json", Path(directory) / "model"
            source.write_text(json.dumps(config))
            subprocess.run([binary, "synth", f"--config={source}", model], check=True)
            # The first start makes the int8 trunk.
            measure(binary, model, 1)
            first_peak = 0
            for length in lengths:
                stats, peak = measure(binary, model, length)
                first_peak = first_peak or peak
                more = length - LENGTHS[0]
                growth = f"{(peak - first_peak) / more / 1e3:.1f}" if more else ""
                times = f"{length / stats['prefill_tps']:.1f} | {1e3 / stats['steady_tps']:.1f}"
                print(f"| {name} | {length} | {times} | {peak / 1e6:.0f} | {growth} |", flush=True)


if __name__ == "__main__":
    main()
