"""Choosing the weights to freeze by the names that an export gives them."""

import fnmatch
import logging
import re
from collections.abc import Mapping, Sequence

from meshloom.errors import require
from meshloom.pretrained.family import Stored
from meshloom.training.freezing import Frozen

log = logging.getLogger(__name__)


def choose_frozen(patterns: Sequence[str], stored: Mapping[str, Stored]) -> Frozen:
    """A pattern is a glob for any run of a name's dotted parts: `embeddings`, or `layer.[0-11]`."""

    def matching(names: Sequence[str], patterns: Sequence[str]) -> tuple[int, ...]:
        return tuple(n for n, name in enumerate(names) if any(_matches(name, each) for each in patterns))

    names = list(dict.fromkeys(name for each in stored.values() for name in each.names))
    samples = ", ".join(dict.fromkeys(each.names[0].rpartition(".")[0] for each in stored.values()))
    for pattern in patterns:
        require(
            matching(names, [pattern]), f"train.freeze: {pattern!r} matches no weight. There are {samples}."
        )
    frozen = len(matching(names, patterns))
    require(frozen < len(names), "train.freeze matches every weight, which leaves nothing to train.")
    if frozen:
        log.info("Freezing %s of the %s tensors.", frozen, len(names))
    layers = {path: matching(each.names, patterns) for path, each in stored.items()}
    return Frozen(tuple((path, some) for path, some in layers.items() if some))


def _matches(name: str, pattern: str) -> bool:
    if span := re.search(r"\[(\d{1,4})-(\d{1,4})\]", pattern):  # A glob would read that as single digits.
        numbers = [n for n in re.findall(r"\d+", name) if int(span[1]) <= int(n) <= int(span[2])]
        return any(_matches(name, pattern.replace(span[0], number, 1)) for number in numbers)
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
