#!/usr/bin/env python3
"""Trains the demo model on one NVIDIA GPU. Needs torch, safetensors and regex.

Writes the checkpoint, and `reference.json` with this code's own results on it."""

import argparse
import json
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing import Pool
from pathlib import Path

import chat
import tasks
import torch
from torch import Tensor

import model

ROWS, LENGTH = 16, 1024
MATRIX_RATE, OTHER_RATE, BALANCE_RATE = 0.012, 0.003, 1e-3
MOMENTUM, DECAY, WARM_UP_STEPS, SMOOTHING = 0.95, 0.03, 200, 0.01
IGNORED = -100

tokenizers: dict[int, chat.Tokenizer] = {}


def pack(seed: int, step: int) -> list[list[list[int]]]:
    """A batch: its ids, the id to say after each, and the number of each position's text."""
    writer = tasks.Writer((seed << 32) + step)
    rows: list[list[list[int]]] = [[[], [], []] for _ in range(ROWS)]
    misses = 0
    while misses < 8:
        ids, said = tokenizers[seed].encode(chat.sample(writer))
        padding = 3 + -(len(ids) + 3) % model.CHUNK
        row = next((row for row in rows if len(row[0]) + len(ids) + padding <= LENGTH), None)
        if row is None:
            misses += 1
            continue
        targets = [id if is_said else IGNORED for id, is_said in zip(ids, said, strict=True)]
        row[2] += [len(row[0]) + 1] * len(ids) + [0] * padding
        row[1] += targets[1:] + [IGNORED] * (padding + 1)
        row[0] += ids + [0] * padding
    fills = (0, IGNORED, 0)
    return [[row[at] + [fills[at]] * (LENGTH - len(row[at])) for row in rows] for at in range(3)]


def packed_bytes(seed: int, step: int) -> bytes:
    return bytes(torch.tensor(pack(seed, step), dtype=torch.int16).numpy().tobytes())


def orthogonal(update: Tensor) -> Tensor:
    """Muon: brings a matrix's singular values near one, by Newton-Schulz steps."""
    is_tall = update.shape[-2] > update.shape[-1]
    x = (update.mT if is_tall else update).bfloat16()
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        square = x @ x.mT
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return (x.mT if is_tall else x) * max(1, update.shape[-2] / update.shape[-1]) ** 0.5


class Trainer:
    """A step is thousands of small kernels, so it is recorded once as a CUDA graph."""

    def __init__(self) -> None:
        self.weights = {name: value.cuda() for name, value in model.initial_weights().items()}
        self.model = model.Model(self.weights, compiles=True)
        self.batch = torch.ones(3, ROWS, LENGTH, dtype=torch.long, device="cuda")
        self.pace, self.rate = torch.zeros((), device="cuda"), torch.zeros((), device="cuda")
        self.learnt: list[Tensor] = []
        by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        others = []
        for name, value in self.weights.items():
            if name.endswith("correction_bias"):
                continue
            self.learnt.append(value.requires_grad_())
            is_inner = ".layers." in name and not name.endswith("gate.weight")
            if is_inner and value.dim() > 1 and min(value.shape) >= 32:
                by_shape.setdefault(tuple(value.shape), []).append(value)
            else:
                others.append(value)
        self.matrices = [(like, torch.zeros_like(torch.stack(like))) for like in by_shape.values()]
        self.adam = torch.optim.AdamW(
            others, self.rate, betas=(0.9, 0.98), weight_decay=0, capturable=True, fused=True
        )
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.run()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.misses = self.run()

    def run(self) -> Tensor:
        """Returns how many of the batch's tokens were guessed wrong."""
        ids, targets, texts = self.batch
        for value in self.learnt:
            value.grad = None
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            logits = self.model.logits(ids, texts)
        torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), targets.flatten(), label_smoothing=SMOOTHING
        ).backward()
        with torch.no_grad():
            torch.nn.utils.clip_grad_norm_(self.learnt, 1.0)
            self.rate.copy_(OTHER_RATE * self.pace)
            self.adam.step()
            for like, momentum in self.matrices:
                gradient = torch.stack([value.grad for value in like])
                momentum.lerp_(gradient, 1 - MOMENTUM)
                updates = orthogonal(gradient.lerp(momentum, MOMENTUM)) + DECAY * torch.stack(like)
                for value, update in zip(like, updates * MATRIX_RATE * self.pace, strict=True):
                    value.sub_(update)
            for prefix, load in self.model.loads.items():
                nudge = (model.CHOSEN / model.EXPERTS - load).sign() * BALANCE_RATE * self.pace
                self.weights[f"{prefix}gate.e_score_correction_bias"] += nudge
            return ((logits.argmax(-1) != targets) & (targets != IGNORED)).sum()

    def step(self, batch: bytes, pace: float) -> Tensor:
        self.batch.copy_(torch.frombuffer(bytearray(batch), dtype=torch.int16).view_as(self.batch))
        self.pace.fill_(pace)
        self.graph.replay()
        return self.misses


def references(weights: model.Weights, tokenizer: chat.Tokenizer) -> Iterator[tasks.Json]:
    """For each task a conversation, and the likeliest ids after each of its positions, in f32."""
    writer = tasks.Writer(0)
    for task in tasks.TASKS:
        exchange = tasks.draw(writer, task, for_tests=True)
        ids, said = tokenizer.encode(chat.render([exchange], "max", None))
        padded = torch.tensor([ids + [0] * (-len(ids) % model.CHUNK)])
        logits = model.Model(weights).logits(padded, torch.ones_like(padded))[0, : len(ids)]
        start = said.index(True)
        top = logits[start - 1 :].log_softmax(-1).topk(3)
        yield {
            "request": exchange.request("max"),
            "prompt_tokens": start,
            "ids": ids,
            "top_logprobs": [[round(value, 5) for value in row] for row in top.values.tolist()],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--steps", type=int, default=16_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch._dynamo.config.recompile_limit = 32
    tokenizer = tokenizers[options.seed] = chat.Tokenizer(chat.learn_tokens(options.seed))
    with Pool(initializer=torch.set_num_threads, initargs=(1,)) as pool:
        batches = pool.imap(partial(packed_bytes, options.seed), range(options.steps), 8)
        trainer, started, misses = Trainer(), time.monotonic(), 0
        for step, batch in enumerate(batches, 1):
            pace = min(step / WARM_UP_STEPS, 1, (1 - step / options.steps) / 0.7)
            misses += trainer.step(batch, pace)
            if step % 500 == 0:
                seconds = time.monotonic() - started
                print(f"step {step}, {seconds:.0f} s: {misses / 500:.1f} wrong a batch", flush=True)
                misses = 0
    options.directory.mkdir(parents=True, exist_ok=True)
    tokenizer.save(options.directory)
    cases = list(references(model.save(trainer.weights, options.directory), tokenizer))
    (options.directory / "reference.json").write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
