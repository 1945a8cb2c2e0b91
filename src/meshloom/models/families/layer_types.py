"""Which layers have a sliding window: the list `layer_types` in config.json, and our `window_pattern`."""

from typing import Any

from meshloom.errors import require
from meshloom.models.family import Json
from meshloom.nn.attention.sliding import SlidingWindow

_SLIDING = "sliding_attention"
_FULL = "full_attention"


def read_pattern(stated: Json, *, otherwise: str) -> str:
    """The shortest that gives the list, so that a model keeps its rhythm at another depth."""
    types = stated.get("layer_types")
    if types is None:
        return otherwise
    require(
        isinstance(types, list)
        and 0 < len(types) == stated.get("num_hidden_layers", len(types))
        and all(each in (_SLIDING, _FULL) for each in types),
        f"layer_types must list {_SLIDING} or {_FULL} for each layer.",
    )
    letters = "".join("S" if each == _SLIDING else "F" for each in types)
    period = next(n for n in range(1, len(letters) + 1) if letters.startswith(letters[n:]))
    return letters[:period]


def layer_types(window: SlidingWindow | None, layers: int) -> list[str]:
    return [_SLIDING if window and window.applies(layer) else _FULL for layer in range(layers)]


def read_count(stated: Json, key: str, *, default: int, least: int = 1) -> int:
    """Of layers or positions, for a key that a setting is worked out from."""
    count: Any = stated.get(key, default)
    require(
        isinstance(count, int) and least <= count <= 1 << 24,
        f"{key} is {count!r}. It must be a whole number from {least} to {1 << 24:,}.",
    )
    return int(count)
