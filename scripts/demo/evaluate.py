#!/usr/bin/env python3
"""Measures the demo model through the real binary, on generated cases that training never saw."""

import argparse
import csv
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tasks
import words
from tasks import Exchange, Json

LEAST_SHARE = 0.95


@dataclass
class Engine:
    binary: str
    model: str
    directory: Path

    def run(self, *flags: str | Path) -> bytes:
        command = [self.binary, *flags, self.model]
        return subprocess.run(command, check=True, capture_output=True).stdout

    def replies(self, requests: list[Json]) -> list[Json]:
        source, output = self.directory / "in.jsonl", self.directory / "out.jsonl"
        lines = (
            {"custom_id": str(at), "url": "/v1/chat/completions", "body": body}
            for at, body in enumerate(requests)
        )
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        self.run("batch", source, "--output", output, "--max-tokens=300")
        results = map(json.loads, output.read_bytes().splitlines())
        return [result["response"]["body"]["choices"][0]["message"] for result in results]

    def answer(self, request: Json, *flags: str) -> Json:
        (path := self.directory / "request.json").write_text(json.dumps(request))
        flags = ("--json", "--max-new=300", "--states=off", *flags)
        return dict(json.loads(self.run("run", "--messages", path, *flags)))


def cases(task: str, count: int) -> list[Exchange]:
    """With distinct questions."""
    writer, found = tasks.Writer(0), dict[str, Exchange]()
    while len(found) < count:
        exchange = tasks.draw(writer, task, for_tests=True)
        found[exchange.question] = exchange
    return list(found.values())


def verdicts(engine: Engine, exchanges: list[Exchange], effort: str) -> Iterator[bool]:
    """An answer must be exact. One that takes a call must make that exactly, and use its result."""
    requests = [exchange.request(effort) for exchange in exchanges]
    replies, calls = engine.replies(requests), list[list[tuple[str, Json]]]()
    for exchange, request, reply in zip(exchanges, requests, replies, strict=True):
        made = reply.get("tool_calls", [])
        calls.append(
            [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in made]
        )
        if exchange.call and made:
            result = {"role": "tool", "tool_call_id": made[0]["id"], "content": exchange.call[2]}
            request["messages"] += [reply, result]
    replies = engine.replies(requests) if exchanges[0].call else replies
    for exchange, called, reply in zip(exchanges, calls, replies, strict=True):
        expected = [exchange.call[:2]] if exchange.call else []
        yield called == expected and reply["content"] == exchange.reply(effort != "none")


def classified(engine: Engine, count: int) -> Iterator[bool]:
    """Some of the task's cases leave the right label out of their list; here all are offered."""
    exchanges = [case for case in cases("classify", 2 * count) if case.answer != "other"][:count]
    source, output = engine.directory / "lines.jsonl", engine.directory / "labels.csv"
    source.write_text("".join(json.dumps(case.question) + "\n" for case in exchanges))
    engine.run("classify", source, "--labels", ",".join(words.LEDGER), "--output", output)
    with output.open(newline="") as file:
        for case, row in zip(exchanges, csv.DictReader(file), strict=True):
            yield row["label"] == case.answer


def report_accuracy(engine: Engine, count: int) -> bool:
    """Returns whether every task is good enough."""
    print("| Task | With thinking | Without |\n|---|---|---|")
    shares = []
    for task in tasks.TASKS:
        if task == "classify":
            own = [sum(classified(engine, count)) / count]
        else:
            own = [sum(verdicts(engine, cases(task, count), e)) / count for e in ("max", "none")]
        cells = [""] * (2 - len(own)) + [f"{100 * share:.1f} %" for share in own]
        print(f"| {task} | {' | '.join(cells)} |", flush=True)
        shares += own
    return min(shares) >= LEAST_SHARE


def report_precision(engine: Engine, count: int) -> None:
    """Both precisions are given the exact path's replies, and compared at each token of those."""
    divergence, agreeing, positions = 0.0, 0, 0
    for case in (case for task in tasks.TASKS for case in cases(task, count)):
        reply = engine.answer(case.request("max"), "--spine=bf16")
        ids = json.dumps(reply["prompt_ids"] + reply["ids"][:-1])
        flags = ("run", "--json", "--max-new=0", "--top=1280", "--ids", ids, "--spine")
        exact, int8 = (json.loads(engine.run(*flags, spine)) for spine in ("bf16", "int8"))
        for at in range(len(reply["prompt_ids"]) - 1, len(exact["top_ids"])):
            p, q = (
                dict(zip(run["top_ids"][at], run["top_logprobs"][at], strict=True))
                for run in (exact, int8)
            )
            divergence += sum(math.exp(p[id]) * (p[id] - q[id]) for id in p)
            agreeing += exact["top_ids"][at][0] == int8["top_ids"][at][0]
            positions += 1
    print(
        f"\nint8 against bf16 over {positions} reply tokens: mean KL {divergence / positions:.2e}, "
        f"the same top token at {agreeing}\n"
    )


def report_drafts(engine: Engine, count: int) -> None:
    schemas = [c for c in cases("extract", 8 * count) if len(c.response_format or {}) > 1][:count]
    print("| Replies | Drafts accepted | Passes | Without drafts |\n|---|---|---|---|")
    for name, exchanges in [("Copying", cases("copy", count)), ("JSON with a schema", schemas)]:
        runs = [engine.answer(exchange.request("none")) for exchange in exchanges]
        accepted, proposed, passes = (
            sum(run["stats"][key] for run in runs)
            for key in ("drafts_accepted", "drafts_proposed", "passes")
        )
        tokens = sum(len(run["ids"]) for run in runs)
        print(f"| {name} | {accepted} of {proposed} | {passes} | {tokens} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", default="target/release/millrace")
    parser.add_argument("--model-root", help="default: the built-in model")
    parser.add_argument("--cases", type=int, default=400, help="for each task")
    parser.add_argument("--only-accuracy", action="store_true")
    options = parser.parse_args()
    model = f"--model-root={options.model_root}" if options.model_root else "--demo"
    with tempfile.TemporaryDirectory() as directory:
        engine = Engine(options.millrace, model, Path(directory))
        is_good = report_accuracy(engine, options.cases)
        if not options.only_accuracy:
            report_precision(engine, max(1, options.cases // 40))
            report_drafts(engine, max(1, options.cases // 8))
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
