"""The demo's own vocabulary, and K3's chat format in it."""

import base64
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import regex
import tasks
from tasks import Exchange, Json, Writer

ORDINARY, CONTROLS = 1024, 256
CONTROL_NAMES = ["[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
END, OPEN, CLOSE, SEP = range(ORDINARY + 2, ORDINARY + 6)
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, TAIL = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PIECE = regex.compile(
    rf"\p{{Han}}+|{LEAD}{UPPER}*{LOWER}+{TAIL}|{LEAD}{UPPER}+{LOWER}*{TAIL}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    regex.V1,
)

# The format's fixed texts.
TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort={}`."
)
MUST_CALL = (
    "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message."
)
FORMAT = (
    "The system is invoked with `response_format={}`.\nYour response must be raw JSON data without "
    "markdown code blocks (```json) or any additional formatting."
)
SCHEMA = "\nThe JSON data must match the following schema:\n"

# Text or a control id, and whether the model is to say it.
Piece = tuple[str | int, bool]


def fenced(value: object) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return f"```json\n{text}\n```"


def opening(tag: str, **attributes: str) -> list[str | int]:
    parts = [part for key, value in attributes.items() for part in (f" {key}", '="', value, '"')]
    return [OPEN, tag, *parts, SEP]


def closing(tag: str) -> list[str | int]:
    return [CLOSE, tag, SEP]


def given(text: str, **attributes: str) -> Iterator[Piece]:
    for part in [*opening("message", **attributes), text, *closing("message"), END]:
        yield part, False


def turn(thought: str | None, answer: str, call: tuple[str, Json] | None) -> Iterator[Piece]:
    start = opening("response" if thought is None else "think")
    yield from ((part, False) for part in opening("message", role="assistant") + start)
    own = [] if thought is None else [thought, *closing("think"), *opening("response")]
    own += [answer, *closing("response")]
    if call:
        own += opening("tools") + opening("call", tool=call[0], index="1")
        for key, value in call[1].items():
            own += [*opening("argument", key=key, type="string"), value, *closing("argument")]
        own += closing("call") + closing("tools")
    # Many clients do not send the thinking back. Such a turn is only context.
    yield from ((part, thought != "") for part in [*own, *closing("message"), END])


def render(exchanges: list[Exchange], effort: str | None, writer: Writer | None) -> Iterator[Piece]:
    """`writer` varies what clients vary."""

    def varies(share: float) -> bool:
        return writer is not None and writer.chance(share)

    if exchanges[0].tools:
        yield from given(TOOLS + fenced(exchanges[0].tools), role="system", type="tool-declare")
    if effort:
        yield from given(EFFORT.format(effort), role="system", type="thinking-effort")
    if exchanges[0].system:
        yield from given(exchanges[0].system, role="system")
    for exchange in exchanges:
        yield from given(exchange.question, role="user")
        thought = exchange.thought
        if exchange.call:
            name, arguments, result = exchange.call
            if varies(0.1):
                yield from given(MUST_CALL, role="system", type="tool-choice")
            yield from turn(effort and ("" if varies(0.2) else thought), "", (name, arguments))
            yield from given(result, role="tool", tool=name, index="1")
            thought = "I have the result."
        if shape := exchange.response_format:
            schema = SCHEMA + fenced(shape["json_schema"]["schema"]) if len(shape) > 1 else ""
            note = FORMAT.format(shape["type"]) + schema
            yield from given(note, role="system", type="response-format")
        is_dropped = exchange is not exchanges[-1] and varies(0.2)
        answer = exchange.reply(effort is not None)
        yield from turn(effort and ("" if is_dropped else thought), answer, None)


def sample(writer: Writer) -> Iterator[Piece]:
    if writer.chance(0.02):
        # A raw prompt.
        text = tasks.draw(writer, writer.dice.choice(list(tasks.TASKS)), for_tests=False).question
        return iter([(text, False), ("\n" + tasks.REFUSAL, True), (END, True)])
    exchanges = tasks.conversation(writer)
    thinks = writer.chance(0.15 if tasks.RUBRIC_END in (exchanges[0].system or "") else 0.55)
    return render(exchanges, writer.say("(max|max|high|low)") if thinks else None, writer)


def learn_tokens(seed: int) -> list[bytes]:
    """Byte pairs, the most frequent first. Digits stay single, which makes figures easy to compare."""
    writer = Writer(seed)
    texts = (part for _ in range(4000) for part, _ in sample(writer) if isinstance(part, str))
    counts = Counter(piece for text in texts for piece in PIECE.findall(text))
    spelled = {
        piece: [bytes([byte]) for byte in piece.encode()]
        for piece, count in counts.items()
        if count > 2 and not piece.isdigit()
    }
    tokens = [bytes([byte]) for byte in range(256)]
    while len(tokens) < ORDINARY:
        pairs: Counter[bytes] = Counter()
        for piece, parts in spelled.items():
            for left, right in itertools.pairwise(parts):
                pairs[left + right] += counts[piece]
        tokens.append(pairs.most_common(1)[0][0])
        for parts in spelled.values():
            for at in reversed(range(len(parts) - 1)):
                if b"".join(parts[at : at + 2]) == tokens[-1] and at + 1 < len(parts):
                    parts[at : at + 2] = [tokens[-1]]
    return tokens


class Tokenizer:
    def __init__(self, tokens: list[bytes]) -> None:
        self.ranks = {token: rank for rank, token in enumerate(tokens)}
        self.encode_piece = lru_cache(maxsize=1 << 16)(self.merge)

    def merge(self, piece: str) -> list[int]:
        """As tiktoken does: the pair that makes the lowest rank, again and again."""
        if (whole := piece.encode()) in self.ranks:
            return [self.ranks[whole]]
        parts = [bytes([byte]) for byte in whole]
        while len(parts) > 1:
            joined = (parts[at] + parts[at + 1] for at in range(len(parts) - 1))
            rank, at = min((self.ranks.get(pair, ORDINARY), at) for at, pair in enumerate(joined))
            if rank == ORDINARY:
                break
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return [self.ranks[part] for part in parts]

    def encode(self, pieces: Iterator[Piece]) -> tuple[list[int], list[bool]]:
        ids: list[int] = []
        said: list[bool] = []
        for part, is_said in pieces:
            if isinstance(part, int):
                ids.append(part)
            else:
                for piece in PIECE.findall(part):
                    ids += self.encode_piece(piece)
            said += [is_said] * (len(ids) - len(said))
        return ids, said

    def save(self, directory: Path) -> None:
        ranks = (f"{base64.b64encode(t).decode()} {rank}\n" for t, rank in self.ranks.items())
        (directory / "tiktoken.model").write_text("".join(ranks))
        names = {ORDINARY + at: {"content": name} for at, name in enumerate(CONTROL_NAMES)}
        config = json.dumps({"added_tokens_decoder": names}, indent=2)
        (directory / "tokenizer_config.json").write_text(config + "\n")
