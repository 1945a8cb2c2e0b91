"""The `decode.` settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from meshloom.errors import require
from meshloom.settings import DECIDED_ONCE, EXPORTED, FREE

MAX_BEAMS = 64
MAX_NGRAM_SIZE = 64

Auto = Literal["auto"]
"""As the model's own generation settings say."""

_COUNT = (lambda count: 0 <= count < 2**31, "0 or more")
_POSITIVE_COUNT = (lambda count: 0 < count < 2**31, "1 or more")
_PENALTY = (lambda penalty: penalty > 0, "above 0, and 1 for none")
_NGRAM_SIZE = (lambda size: 0 <= size <= MAX_NGRAM_SIZE, f"from 0, for none, to {MAX_NGRAM_SIZE}")
_IDS = (lambda ids: all(0 <= id_ < 2**31 for id_ in ids), "ids of tokens, which are 0 or more")
_BEAMS = (lambda beams: 1 <= beams <= MAX_BEAMS, f"from 1 to {MAX_BEAMS}")
_RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "max_new_tokens": _POSITIVE_COUNT,
    "max_length": _POSITIVE_COUNT,
    "min_new_tokens": _COUNT,
    "min_length": _COUNT,
    "beams": _BEAMS,
    "num_beams": _BEAMS,
    "length_penalty": (lambda power: abs(power) <= 8, "from -8 to 8"),
    "repetition_penalty": _PENALTY,
    "encoder_repetition_penalty": _PENALTY,
    "no_repeat_ngram_size": _NGRAM_SIZE,
    "encoder_no_repeat_ngram_size": _NGRAM_SIZE,
    "stop_strings": (all, "texts that are not empty"),
    "eos_token_id": _IDS,
    "forced_eos_token_id": _IDS,
    "suppress_tokens": _IDS,
    "begin_suppress_tokens": _IDS,
    "forced_bos_token_id": _COUNT,
    "decoder_start_token_id": _COUNT,
    "bad_words_ids": (all, "lists of ids that are not empty"),
    "exponential_decay_length_penalty": (
        lambda pair: len(pair) == 2 and pair[1] > 0,
        "a number of tokens and a factor above 0",
    ),
    "temperature": (lambda temperature: temperature >= 0, "0 or more"),
    "top_k": _POSITIVE_COUNT,
    "top_p": (lambda share: 0 < share <= 1, "above 0, and at most 1"),
    "min_p": (lambda share: 0 <= share <= 1, "from 0 to 1"),
    "seed": (lambda seed: 0 <= seed < 2**32, f"from 0 to {2**32 - 1}"),
}
SAMPLING = ("temperature", "top_k", "top_p", "min_p")
"""To set one of these is to ask for sampling."""
FLAGS = (
    "max_new_tokens",
    "min_new_tokens",
    "beams",
    "length_penalty",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "stop_strings",
    "sample",
    *SAMPLING,
    "seed",
)
"""The settings that are also flags and keyword arguments."""


def check_range(name: str, value: Any, *, label: str) -> None:
    if name in _RANGES and value not in (None, "auto"):
        is_valid, rule = _RANGES[name]
        require(is_valid(value), f"{label} is {value}. It must be {rule}.")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    """What the user or the recipe chose. strategy.py fills in the rest from the model's own settings."""

    from_model: Annotated[bool, FREE, EXPORTED] = True
    """Whether to follow those. The tokens that start and end a text are the model's in any case."""
    max_new_tokens: Annotated[Auto | int | None, FREE, EXPORTED, DECIDED_ONCE] = "auto"
    """With None, as many as a target may have."""
    min_new_tokens: Annotated[Auto | int, FREE, EXPORTED] = "auto"
    beams: Annotated[Auto | int, FREE, EXPORTED, DECIDED_ONCE] = "auto"
    length_penalty: Annotated[Auto | float, FREE, EXPORTED, DECIDED_ONCE] = "auto"
    """A finished beam's log-probability is divided by its length to this power."""
    early_stopping: Annotated[Literal["auto", "never"] | bool, FREE, EXPORTED] = "auto"
    repetition_penalty: Annotated[Auto | float, FREE, EXPORTED] = "auto"
    no_repeat_ngram_size: Annotated[Auto | int, FREE, EXPORTED] = "auto"
    stop_strings: Annotated[Auto | tuple[str, ...], FREE, EXPORTED] = "auto"
    eos_token_id: Annotated[Auto | tuple[int, ...], FREE, EXPORTED] = "auto"
    decoder_start_token_id: Annotated[Auto | int, FREE, EXPORTED] = "auto"
    forced_bos_token_id: Annotated[Auto | int | None, FREE, EXPORTED] = "auto"
    forced_eos_token_id: Annotated[Auto | tuple[int, ...], FREE, EXPORTED] = "auto"
    suppress_tokens: Annotated[Auto | tuple[int, ...], FREE, EXPORTED] = "auto"
    begin_suppress_tokens: Annotated[Auto | tuple[int, ...], FREE, EXPORTED] = "auto"
    sample: Annotated[bool, FREE] = False
    """Sample as the model suggests. Each of the next four asks for that too, with one value changed."""
    temperature: Annotated[float | None, FREE] = None
    """0 takes the likeliest token."""
    top_k: Annotated[int | None, FREE] = None
    top_p: Annotated[float | None, FREE] = None
    min_p: Annotated[float | None, FREE] = None
    seed: Annotated[int, FREE] = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            flag = f" (--{name.replace('_', '-')})" if name in FLAGS else ""
            check_range(name, value, label=f"decode.{name}{flag}")
        require(
            self.beams in ("auto", 1) or not self.samples,
            f"decode.beams (--beams) is {self.beams}. It must be 1 when sampling, as beam search draws "
            "nothing.",
        )

    @property
    def samples(self) -> bool:
        is_asked = self.sample or any(getattr(self, name) is not None for name in SAMPLING)
        return is_asked and self.temperature != 0
