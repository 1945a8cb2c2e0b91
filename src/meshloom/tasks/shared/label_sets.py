"""Which labels a head gets: from the settings, the pretrained model or the data."""

import logging
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from meshloom.errors import InputError
from meshloom.models.config import Head
from meshloom.tasks.shared.labels import LabelConfig, Labels, is_whole, label_key

log = logging.getLogger(__name__)

L = TypeVar("L", bound=Hashable)

MAX_LABELS = 100_000


@dataclass
class Tally(Generic[L]):
    """How often each label comes, and where it first does."""

    counts: Counter[L] = field(default_factory=Counter)
    locations: dict[L, str] = field(default_factory=dict)

    def add(self, label: L, location: str, count: int = 1) -> None:
        self.counts[label] += count
        self.locations.setdefault(label, location)

    def error(self, label: L, problem: str) -> InputError:
        return InputError(f"{self.locations[label]}: {problem}")


def counts_by_number(seen: Tally[str], names: Sequence[str]) -> list[int]:
    known = Labels(names)
    counts = Counter[int | None]()
    for label, count in seen.counts.items():
        counts[known.find(label)] += count
    return [counts[number] for number in range(len(names))]


def choose_labels(
    config: LabelConfig,
    seen: Tally[str],
    head: Head | None,
    *,
    shared: Iterable[str] = (),
    schema_names: Sequence[str] = (),
    is_legacy: bool = False,
) -> tuple[str, ...]:
    """Those that were set; else the head's and any new ones, if the data uses those; else the data's own.

    `shared` labels are in every set, and so say nothing about whether the head is meant for this data.
    """
    if config.labels:
        return config.labels
    counts = seen.counts
    if head and len(head.labels) > 1 and not config.fresh_head:
        known = Labels(head.labels)
        if any(known.find(label) is not None for label in counts.keys() - shared or counts):
            return head.labels + _new_labels(seen, known)
    if schema_names and counts.keys() <= set(schema_names):
        return tuple(dict.fromkeys(schema_names))
    names = _distinct(counts, keeps_zeros=not is_legacy)
    _check(seen, names)
    if all(map(is_whole, names)):
        return tuple(sorted(names, key=lambda name: (int(name), name)))
    return tuple(sorted(names, key=lambda name: (name not in shared, name.casefold())))


def _new_labels(seen: Tally[str], known: Labels) -> tuple[str, ...]:
    """None if one comes only once, as a slip does, or if the data numbers the labels that the head names."""
    new = Counter({label: count for label, count in seen.counts.items() if known.find(label) is None})
    are_numbers = any(map(is_whole, seen.counts)) and not all(map(is_whole, known.names))
    if not new or are_numbers or min(new.values()) == 1:
        return ()
    names = tuple(sorted(_distinct(new, keeps_zeros=True), key=str.casefold))
    log.warning(
        "These labels are added to the model's: %s. For only the data's, use --set task.fresh_head=true.",
        ", ".join(map(repr, names[:24])),
    )
    return names


def _distinct(counts: Counter[str], *, keeps_zeros: bool) -> list[str]:
    """Each in its commonest spelling. Codes such as 01 and 1 differ."""

    def key(label: str) -> str:
        return label if keeps_zeros and re.fullmatch(r"0\d+", label) else label_key(label)

    names = {key(label): label for label, _ in reversed(counts.most_common())}
    if len(names) < len(counts):
        merged = next(label for label in counts if names[key(label)] != label)
        log.warning("Labels that differ only as %r and %r do are taken as one.", merged, names[key(merged)])
    if len({label_key(name) for name in names.values()}) < len(names):
        log.warning("Labels that differ only in their leading zeros are taken as different classes.")
    return list(names.values())


def _check(seen: Tally[str], names: Sequence[str]) -> None:
    counts = seen.counts
    total = counts.total()
    non_numbers = [label for label in counts if not is_whole(label)]
    if 0 < len(non_numbers) <= 3 and sum(map(counts.__getitem__, non_numbers)) <= total // 10:
        raise seen.error(
            non_numbers[0],
            f"the label {non_numbers[0]!r} is among labels that are otherwise numbers. Correct it, or if it "
            "is meant, list all the labels in task.labels.",
        )
    if odd := next((label for label in counts if label in ("NA", "-100")), None):
        raise seen.error(
            odd,
            f"the label {odd!r} usually marks a missing one, and {counts[odd]:,} have it. Leave them out "
            f"with --set data.skip_labels={odd}, or if it is meant, list all the labels in task.labels.",
        )
    if not 1 < len(names) <= MAX_LABELS:
        raise seen.error(
            next(iter(counts)),
            f"this data has {len(names):,} different labels{' or more' * (len(names) > 1)}, and there "
            f"must be from 2 to {MAX_LABELS:,}. Check that data.label_field is the right column, or list "
            "the labels in task.labels.",
        )
    if [label for label in counts if label.startswith("-")] == ["-1"] and len(names) > 2:
        log.warning(
            "%s: the label -1 is taken as a class, with %s records. If it stands for no label, leave them "
            "out with --set data.skip_labels=-1.",
            seen.locations["-1"],
            f"{counts['-1']:,}",
        )
    lone = next((label for label, count in counts.items() if count == 1), None)
    if lone and total > 20 * len(names):
        log.warning("%s: no other record has the label %r. Is it a slip?", seen.locations[lone], lone)
