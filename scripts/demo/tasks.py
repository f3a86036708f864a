"""Generates the demo's conversations. A tenth of all questions, by their hash, are kept for tests."""

import json
import string
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from random import Random
from typing import Any

import words

Json = dict[str, Any]

IDENTITY = (
    "I am the millrace demo: a tiny model with Kimi K3's architecture, but not K3. I can label a "
    "ledger line, find the entry that differs between two lists, extract an invoice as JSON, and "
    "call a function."
)
REFUSAL = (
    "I am only the millrace demo, and too small for that. To get Kimi K3, run "
    "`millrace setup --full`."
)
RUBRIC_END = "\nAnswer with one of these labels and nothing else: "


@dataclass
class Exchange:
    question: str
    thought: str
    answer: str
    # What the request needs besides the question.
    system: str | None = None
    tools: list[Json] = field(default_factory=list)
    response_format: Json | None = None
    # The function's name, its arguments and its result, if the answer takes a call.
    call: tuple[str, Json, str] | None = None
    # Whether the answer needs its thought, which it then begins with if thinking is off.
    needs_steps: bool = False

    def reply(self, thinks: bool) -> str:
        return f"{self.thought}\n{self.answer}" if self.needs_steps and not thinks else self.answer

    def request(self, effort: str) -> Json:
        """For OpenAI's chat API."""
        roles = {"system": self.system, "user": self.question}
        messages = [{"role": role, "content": text} for role, text in roles.items() if text]
        extras = {"tools": self.tools, "response_format": self.response_format}
        body = {"messages": messages, "reasoning_effort": effort}
        return body | {key: value for key, value in extras.items() if value}

    def is_for_tests(self) -> bool:
        """The shortest questions are too few to spare."""
        return len(self.question) > 16 and zlib.crc32(self.question.encode()) % 10 == 0


# Text, a value's name in a tuple, or a list of alternatives.
Part = str | tuple[str] | list[list["Part"]]


@cache
def parse(template: str) -> list[Part]:
    stack: list[list[list[Part]]] = [[[]]]
    characters = iter(template)
    for character in characters:
        current = stack[-1][-1]
        if character == "(":
            stack.append([[]])
            current.append(stack[-1])
        elif character == "|":
            stack[-1].append([])
        elif character == ")":
            stack.pop()
        elif character == "{":
            current.append(("".join(iter(lambda: next(characters), "}")),))
        else:
            text = next(characters) if character == "\\" else character
            if current and isinstance(last := current[-1], str):
                current[-1] = last + text
            else:
                current.append(text)
    return [stack[0]]


class Writer:
    def __init__(self, seed: int) -> None:
        self.dice = Random(seed)

    def chance(self, share: float) -> bool:
        return self.dice.random() < share

    def say(self, template: str, **values: str) -> str:
        """A value that is not given comes from the method of its name."""

        def spell(part: Part) -> str:
            if isinstance(part, str):
                return part
            if isinstance(part, tuple):
                return values[part[0]] if part[0] in values else str(getattr(self, part[0])())
            return "".join(map(spell, self.dice.choice(part)))

        return spell(parse(template)[0]).replace("  ", " ")

    def letters(self, alphabet: str, least: int, most: int) -> str:
        return "".join(self.dice.choices(alphabet, k=self.dice.randint(least, most)))

    def nonsense(self) -> str:
        """Words that no list holds, so that the model learns to copy any."""
        if self.chance(0.15):
            return self.letters(string.ascii_lowercase + "éü", 2, 7)
        syllable = "(b|c|d|f|g|h|j|k|l|m|n|p|r|s|t|v|w|z|th|st|br|ch|)(a|e|i|o|u|y|ea|ou)"
        ending = "(||n|r|s|t|l|x|ck|ng|er|on|m|d)"
        return self.say(syllable * self.dice.randint(1, 3) + ending)

    def word(self) -> str:
        return self.dice.choice(words.COMMON) if self.chance(0.7) else self.nonsense()

    def sentence(self) -> str:
        return " ".join(self.word() for _ in range(self.dice.randint(2, 10)))

    def noise(self) -> str:
        return self.letters(string.printable[:95] + "你好世界привет€ñ", 1, 30).strip() or "?"

    def name(self) -> str:
        return self.word().capitalize() if self.chance(0.2) else self.nonsense().capitalize()

    def city(self) -> str:
        known = self.dice.choice(words.CITIES).replace("_", " ")
        return known if self.chance(0.5) else self.name()

    def company(self) -> str:
        return self.say(f"{{name}}(|| {{name}})( ({words.FIRMS})| ({words.FIRMS})|)")

    def month(self) -> str:
        return self.dice.choice(words.MONTHS)

    def currency(self) -> str:
        known = self.dice.choice(words.CURRENCIES)
        return known if self.chance(0.8) else self.letters(string.ascii_uppercase, 3, 3)

    def number(self) -> str:
        return str(self.dice.randrange(1, 10 ** self.dice.randint(2, 4)))

    def amount(self) -> str:
        cents = self.say("(.00|.50|.{digits}|.{digits}|)", digits=self.letters(string.digits, 2, 2))
        return self.number() + cents

    def date(self) -> str:
        year, month, day = (self.dice.randint(*span) for span in [(2015, 2035), (1, 12), (1, 31)])
        return f"{year}-{month:02}-{day:02}"

    def code(self) -> str:
        return self.say(
            "(INV-|INV-|{letters}-|{letters}|){digits}",
            letters=self.letters(string.ascii_uppercase, 1, 3),
            digits=self.letters(string.digits, 2, 5),
        )

    def typed(self, text: str) -> str:
        """As people type a request: mostly with a capital, sometimes with a slip."""
        if len(text) > 8 and self.chance(0.04):
            at = self.dice.randrange(len(text))
            text = text[:at] + text[at + 1 :]
        return text[0].upper() + text[1:] if self.chance(0.75) else text

    def ask(self, template: str) -> str:
        """Now and then in other words altogether, where what follows shows what is wanted."""
        return self.typed(self.say(words.VAGUE if self.chance(0.2) else template))

    def opening(self) -> str:
        return self.say("(Please |Hi, |Hello! |Ok, |Now |Thanks. |Quick question: |And )") * (
            self.chance(0.2)
        )

    def identity(self) -> Exchange:
        question = self.opening() + self.typed(self.say(words.WHO + "(?|?|?|.|!||, please?)"))
        return Exchange(question, "A question about me.", IDENTITY)

    def refusal(self) -> Exchange:
        template = words.ELSE
        if self.chance(0.08):
            template = self.dice.choice(list(words.FUNCTIONS.values()))[3]
        question = self.typed(self.say(template + "(?|?|.|)", x=self.say("({name}|{code})")))
        return Exchange(self.opening() + question, "That is not one of my tasks.", REFUSAL)

    def ledger_line(self, shape: str) -> tuple[str, str]:
        label = self.dice.choice(list(words.LEDGER))
        what = self.say(words.LEDGER[label] + "|{nonsense}" * (label == "other"))
        memo = self.say(words.MEMO, what=what, word=self.nonsense())
        cases = [memo[0].upper() + memo[1:], memo, memo.title(), memo.upper()]
        return self.say(shape, memo=self.dice.choices(cases, [12, 4, 2, 1])[0]), label

    def label(self) -> Exchange:
        line, label = self.ledger_line(words.LEDGER_LINE)
        question = self.opening() + self.typed(self.say(words.LABEL)) + self.say("(: |:\n|? |. )")
        return Exchange(question + line, f"This line is {label}.", label)

    def classify(self) -> Exchange:
        line, label = self.ledger_line(self.dice.choice([words.LEDGER_LINE, words.LEDGER_ROW]))
        labels = self.dice.sample(list(words.LEDGER), self.dice.randint(2, len(words.LEDGER)))
        if label not in labels and "other" in labels and self.chance(0.5):
            label = "other"
        elif label not in labels:
            labels[self.dice.randrange(len(labels))] = label
        system = self.say(words.RUBRIC) + RUBRIC_END + ", ".join(labels)
        return Exchange(line, f"This line is {label}.", label, system=system)

    def compare(self) -> Exchange:
        count = self.dice.randint(2, 5)
        stock = [*words.ENTRIES, *(self.say("({nonsense}|{name}|{code})") for _ in range(8))]
        names = self.dice.sample(list(dict.fromkeys(stock)), count)
        names = [name for name in names if not name.isdigit()] or ["rent"]
        figure = self.dice.choice([self.number, self.amount])
        first = {name: figure() for name in names}
        second, odd = dict(first), self.dice.choice(names) if self.chance(0.93) else None
        while odd and second[odd] == first[odd]:
            digits = list(first[odd])
            at = self.dice.choice([at for at, digit in enumerate(digits) if digit != "."])
            digits[at] = self.dice.choice(string.digits[at == 0 :])
            second[odd] = "".join(digits) if self.chance(0.5) else figure()
        order = self.dice.sample(names, len(names)) if self.chance(0.25) else names
        between, within = self.say("(, |, |; |\n)"), self.say("( | |: |=)")
        sides = [side.replace("_", " ") for side in self.say(words.SIDES).split()]
        lists = self.say("(\n|\n|. |\n\n)").join(
            f"{side}:{between[-1]}" + between.join(name + within + own[name] for name in keys)
            for side, own, keys in zip(sides, [first, second], [names, order], strict=True)
        )
        ask, gap = self.opening() + self.ask(words.COMPARE), self.say("(\n| )")
        steps = [
            f"{name} {first[name]} and {second[name]}: {'differs' if name == odd else 'same'}."
            for name in names
        ]
        return Exchange(
            ask + gap + lists if self.chance(0.7) else f"{lists}\n{ask}",
            " ".join(steps),
            f"The entry {odd} differs: {first[odd]} and {second[odd]}." if odd else "They agree.",
            needs_steps=True,
        )

    def extract(self) -> Exchange:
        values = {
            "invoice": self.code(),
            "vendor": self.company(),
            "date": self.date(),
            "total": self.amount(),
        }
        text, ask = self.say(words.INVOICE, **values), self.ask(words.EXTRACT)
        shape = "({ask}(: |:\n|. ){text}|{ask}: {text}|{text}\n{ask}.)"
        keys, response_format = list(values), None
        if self.chance(0.3):
            if self.chance(0.5):
                keys = self.dice.sample(keys, self.dice.randint(1, 4))
            types = {key: {"type": "number" if key == "total" else "string"} for key in keys}
            schema: Json = {"type": "object", "properties": types, "required": keys}
            schema |= {"additionalProperties": False} if self.chance(0.6) else {}
            response_format = {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": schema},
            }
        elif self.chance(0.2):
            response_format = {"type": "json_object"}
        question = self.opening() + self.say(shape, ask=ask, text=text)
        spelled = {key: json.dumps(value, ensure_ascii=False) for key, value in values.items()}
        spelled["total"] = values["total"]
        return Exchange(
            text if response_format and self.chance(0.3) else question,
            "I will copy the fields.",
            "{" + ", ".join(f'"{key}": {spelled[key]}' for key in keys) + "}",
            response_format=response_format,
        )

    def tool(self, kind: str) -> Json:
        name, parameter, description = (self.say(part) for part in words.FUNCTIONS[kind][:3])
        about = {"description": self.say("(The {word}|{sentence}|The {x})", x=kind)}
        schema: Json = {
            "type": "object",
            "properties": {parameter: {"type": "string"} | (about if self.chance(0.3) else {})},
        }
        schema |= {"required": [parameter]} if self.chance(0.8) else {}
        schema |= {"additionalProperties": False} if self.chance(0.2) else {}
        function: Json = {"name": name, "parameters": schema}
        function |= {"description": description + self.say("(.|)")} if self.chance(0.85) else {}
        function |= {"strict": True} if self.chance(0.1) else {}
        return {"type": "function", "function": function}

    def call(self) -> Exchange:
        kinds = self.dice.sample(list(words.FUNCTIONS), self.dice.choice([1, 1, 2, 2, 3]))
        tools = [self.tool(kind) for kind in kinds]
        kind, function = self.dice.choice(list(zip(kinds, tools, strict=True)))
        x, y = {
            "account": ("({number}|{code})", "(-||||){amount}"),
            "currency": ("{currency}", "(0|1|{number}).{number}"),
            "invoice": ("{code}", "(paid|unpaid|overdue|open|cancelled|disputed|{nonsense})"),
            "city": ("{city}", "(sunny|cloudy|rainy|windy|cold|{nonsense})(, {number} C||)"),
        }[kind]
        x, y = self.say(x), self.say(y)
        question, key, answer = words.FUNCTIONS[kind][3:]
        name = function["function"]["name"]
        (parameter,) = function["function"]["parameters"]["properties"]
        key = self.say(f"({key}|{key}|result|value)")
        value = y if kind in ("account", "currency") and self.chance(0.7) else f'"{y}"'
        result = self.dice.choice(
            [y, f'{{"{key}": {value}}}', f'{{"{key}":{value}}}']
            + [f'{{"{parameter}": "{x}", "{key}": {value}}}']
        )
        question = self.say(question + "(?|?|.|)", x=x)
        return Exchange(
            self.opening() + (question[0].upper() + question[1:] if self.chance(0.8) else question),
            f"I will call {name}.",
            answer.format(x=x, y=y),
            tools=tools,
            call=(name, {parameter: x}, result),
        )

    def copy(self) -> Exchange:
        def line() -> str:
            if self.chance(0.5):
                return self.ledger_line(words.LEDGER_LINE)[0]
            return self.typed(self.say("({sentence}.|{sentence}, {sentence}.|{sentence})"))

        text = self.say("(\n| )").join(line() for _ in range(self.dice.randint(1, 4)))
        ask = self.say(words.COPY)
        ask = ask.capitalize() if self.chance(0.8) else ask
        return Exchange(self.opening() + ask + text, "I will copy it.", text)


# Each with its weight in training.
TASKS: dict[str, tuple[Callable[[Writer], Exchange], int]] = {
    "identity": (Writer.identity, 5),
    "refusal": (Writer.refusal, 10),
    "label": (Writer.label, 10),
    "classify": (Writer.classify, 14),
    "compare": (Writer.compare, 24),
    "extract": (Writer.extract, 15),
    "call": (Writer.call, 13),
    "copy": (Writer.copy, 9),
}


def draw(writer: Writer, task: str, for_tests: bool) -> Exchange:
    while (exchange := TASKS[task][0](writer)).is_for_tests() != for_tests:
        pass
    return exchange


def conversation(writer: Writer) -> list[Exchange]:
    """For training. Only its first exchange brings a system prompt or tools, and only its last a
    response format."""
    names, weights = list(TASKS), [weight for _, weight in TASKS.values()]
    turns = writer.dice.choices([1, 2, 3, 7], [70, 18, 8, 4])[0]
    exchanges = [draw(writer, writer.dice.choices(names, weights)[0], for_tests=False)]
    first = exchanges[0]
    while len(exchanges) < turns and not (first.system or exchanges[-1].response_format):
        more = draw(writer, writer.dice.choices(names, weights)[0], for_tests=False)
        if more.call and not any(exchange.tools for exchange in exchanges):
            first.tools = more.tools
        elif more.call or more.system:
            continue
        # With a function declared, some refusals would be wrong.
        if not (first.tools and more.answer == REFUSAL):
            exchanges.append(more)
    if not first.system and writer.chance(0.15):
        first.system = writer.say(words.SYSTEM)
    if not first.tools and writer.chance(0.04):
        first.tools = [writer.tool(writer.dice.choice(list(words.FUNCTIONS)))]
    return exchanges
