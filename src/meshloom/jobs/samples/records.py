"""Small datasets that need no download: Python's own manual, and sentences made from lists of words."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from meshloom.data.hashing import hashed

Record = dict[str, Any]

_THINGS = {
    "boats": "Boote",
    "looms": "Webstühle",
    "lamps": "Lampen",
    "books": "Bücher",
    "clocks": "Uhren",
    "hats": "Hüte",
}
_COLOURS = {
    "red": "rote",
    "blue": "blaue",
    "green": "grüne",
    "white": "weiße",
    "black": "schwarze",
    "grey": "graue",
}
_NUMBERS = {"two": "zwei", "three": "drei", "four": "vier", "five": "fünf", "six": "sechs", "nine": "neun"}
_VERBS = {
    "we see": "wir sehen",
    "we buy": "wir kaufen",
    "they have": "sie haben",
    "they need": "sie brauchen",
}
_CITIES = ("Oslo", "Lima", "Cairo", "Hanoi", "New Delhi", "Buenos Aires", "Perth", "Accra")
_OPINIONS = {
    "positive": ("lovely", "sturdy", "splendid", "useful"),
    "negative": ("ugly", "flimsy", "dreadful", "useless"),
}
_DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_GOODS = [f"{colour} {thing}" for colour in _COLOURS for thing in _THINGS]


def manual() -> list[str]:
    from pydoc_data.topics import topics

    return list(topics.values())


def reviews() -> Iterator[Record]:
    for goods, how, label in itertools.product(_GOODS, ("", "very ", "rather "), _OPINIONS):
        yield from ({"text": f"the {goods} are {how}{word}", "label": label} for word in _OPINIONS[label])


def voyages() -> Iterator[Record]:
    def tagged(text: str, kind: str) -> list[tuple[str, str]]:
        return [(word, f"{'I' if n else 'B'}-{kind}" if kind else "O") for n, word in enumerate(text.split())]

    for goods, (start, end) in itertools.product(_GOODS[::3], itertools.permutations(_CITIES, 2)):
        parts = [("the", ""), (goods, "GOODS"), ("went from", ""), (start, "CITY"), ("to", ""), (end, "CITY")]
        words, tags = zip(*(pair for part in parts for pair in tagged(*part)), strict=True)
        yield {"tokens": words, "ner_tags": tags}


def whereabouts() -> Iterator[Record]:
    for goods, (start, end) in itertools.product(_GOODS[::6], itertools.permutations(_CITIES, 2)):
        context = f"The {goods} were made in {start}, and sold in {end}."
        for verb, city in (("made", start), ("sold", end)):
            answers = {"text": [city], "answer_start": [context.index(city)]}
            yield {"question": f"Where were the {goods} {verb}?", "context": context, "answers": answers}


def translations() -> Iterator[Record]:
    for words in itertools.product(*(each.items() for each in (_VERBS, _NUMBERS, _COLOURS, _THINGS))):
        english, german = map(" ".join, zip(*words, strict=True))
        yield {"input": f"{english} today", "target": f"{german} heute"}


def spellings() -> Iterator[Record]:
    for number in map(str, range(100, 1000)):
        yield {"input": f"spell {' '.join(number)}", "target": " ".join(_DIGITS[int(n)] for n in number)}


def passages() -> Iterator[Record]:
    for number, goods in enumerate(_GOODS):
        yield {"id": goods, "text": f"The {goods} are kept in {_CITIES[number % len(_CITIES)]}."}


def questions() -> Iterator[Record]:
    forms = ("Where are the {}?", "Where do we keep the {}?", "Which city has the {}?", "Who holds the {}?")
    for passage, form in itertools.product(passages(), forms):
        yield {"question": form.format(passage["id"]), "answer": passage["text"]}


def searches() -> Iterator[Record]:
    texts = [passage["text"] for passage in passages()]
    for record in questions():
        others = np.roll(texts, -texts.index(record["answer"]))[[1, len(_THINGS)]]
        yield {"query": record["question"], "positive": record["answer"], "negatives": others.tolist()}


def conversations() -> Iterator[Record]:
    for record in spellings():
        turns = zip(("user", "assistant"), record.values(), strict=True)
        yield {"messages": [{"role": role, "content": text} for role, text in turns]}


def preferences() -> Iterator[Record]:
    for goods, (good, bad) in itertools.product(_GOODS, itertools.product(*_OPINIONS.values())):
        yield {
            "prompt": f"How are the {goods}?",
            "chosen": f"They are {good}.",
            "rejected": f"They are {bad}.",
        }


def json_lines(records: Iterable[Record]) -> str:
    return "".join(f"{json.dumps(record)}\n" for record in records)


def split(make: Callable[[], Iterable[Any]]) -> dict[str, str]:
    """The names and contents of a file to train on, and of one with a tenth held out."""
    items = list(make())
    shuffled = [items[n] for n in np.argsort(hashed(0, "samples", np.arange(len(items))), kind="stable")]
    parts = {"train": shuffled[len(items) // 10 :], "dev": shuffled[: len(items) // 10]}
    if isinstance(items[0], str):
        return {f"{name}.txt": "\n\n".join(texts) for name, texts in parts.items()}
    return {f"{name}.jsonl": json_lines(records) for name, records in parts.items()}
