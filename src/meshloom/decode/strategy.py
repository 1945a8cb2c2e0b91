"""How texts are generated: the `decode.` settings, over the model's own, over the defaults."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from meshloom import settings
from meshloom.decode.config import SAMPLING, DecodeConfig, check_range
from meshloom.errors import InputError, require
from meshloom.models.config import ModelConfig
from meshloom.pretrained.generation import start_token, unsupported_keys, with_settings

log = logging.getLogger(__name__)

DECODER_NEW_TOKENS = 64


@dataclass(frozen=True)
class SequenceBias:
    ids: tuple[int, ...]
    bias: float
    """What the last token's score gains after the others."""


@dataclass(frozen=True, kw_only=True)
class Strategy:
    """The fields have the names and the meanings of those of `transformers`' GenerationConfig."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    """With a decoder's prompt, or an encoder-decoder's start token. It counts without `max_new_tokens`."""
    min_new_tokens: int | None = None
    min_length: int = 0
    stop_strings: tuple[str, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    decoder_start_token_id: int | None = None

    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: Literal["never"] | bool = False

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    sequence_bias: tuple[SequenceBias, ...] = ()
    encoder_repetition_penalty: float = 1.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[float, ...] | None = None
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    renormalize_logits: bool = False


def choose_strategy(
    config: DecodeConfig,
    own: Mapping[str, Any],
    model: ModelConfig,
    *,
    source: str,
    stop_ids: tuple[int, ...],
    target_length: int,
    default_new_tokens: int = DECODER_NEW_TOKENS,
) -> Strategy:
    """`own` are the generation settings of the model named `source`. The tokenizer has read `stop_ids`."""
    is_decoder = model.structure == "decoder"
    own = {
        **own,
        "eos_token_id": stop_ids,
        "decoder_start_token_id": None if is_decoder else start_token(own),
    }
    stated = with_settings(own, {f"decode.{name}": value for name, value in vars(config).items()})
    stated = _with_sampling(stated, config)
    try:
        _refuse_unsupported(stated)
        strategy = _parse(stated)
    except InputError as error:
        raise InputError(
            f"{source}: in its generation settings, {error} To generate without them, add "
            "--set decode.from_model=false."
        ) from None
    _check_ids(strategy, vocab=model.vocab or 0, source=source)
    require(
        not is_decoder or config.decoder_start_token_id == "auto",
        "decode.decoder_start_token_id is for an encoder-decoder. Leave it out.",
    )
    _announce(strategy, own)
    if strategy.max_new_tokens or strategy.max_length:
        return strategy
    has_default = is_decoder and config.max_new_tokens == "auto"
    return replace(strategy, max_new_tokens=default_new_tokens if has_default else target_length)


def _with_sampling(stated: Mapping[str, Any], config: DecodeConfig) -> dict[str, Any]:
    """Only the user decides whether to sample. The model's values then serve as defaults."""
    chosen = {name: getattr(config, name) for name in SAMPLING if getattr(config, name) is not None}
    stated = {**stated, **chosen, "do_sample": config.samples}
    if (config.samples or chosen) and config.beams == "auto":
        stated["num_beams"] = 1
    return stated


def _refuse_unsupported(stated: Mapping[str, Any]) -> None:
    keys = unsupported_keys(stated)
    require(not keys, f"{' and '.join(f'{key} is {stated[key]}' for key in keys)}, which is not supported.")


def _parse(stated: Mapping[str, Any]) -> Strategy:
    values = {each.name: stated[each.name] for each in fields(Strategy) if stated.get(each.name) is not None}
    if not values["do_sample"]:
        values = {key: value for key, value in values.items() if key not in SAMPLING}
    if values.get("top_k") == 0:  # That is `transformers`' word for no limit.
        del values["top_k"]
    if isinstance(values.get("stop_strings"), str):
        values["stop_strings"] = [values["stop_strings"]]
    biases = _sequence_biases(values.pop("sequence_bias", []))
    strategy = settings.override(Strategy(), values)
    for key in values:
        check_range(key, getattr(strategy, key), label=key)
    return replace(strategy, sequence_bias=biases, do_sample=strategy.do_sample and strategy.temperature > 0)


def _sequence_biases(stated: Any) -> tuple[SequenceBias, ...]:
    require(
        isinstance(stated, list) and all(isinstance(x, list) and len(x) == 2 and x[0] for x in stated),
        f"sequence_bias is {stated}. It must be a list of pairs, each of some ids and a number.",
    )
    parsed = [
        settings.override(
            SequenceBias((), 0.0),
            {"sequence_bias.ids": ids, "sequence_bias.bias": bias},
            prefix="sequence_bias.",
        )
        for ids, bias in stated
    ]
    return tuple({each.ids: each for each in parsed}.values())  # The last for a sequence counts.


def _check_ids(strategy: Strategy, *, vocab: int, source: str) -> None:
    """Tokens to suppress may lie beyond the vocabulary, as in `transformers`."""
    named = {
        "eos_token_id": strategy.eos_token_id,
        "decoder_start_token_id": [strategy.decoder_start_token_id or 0],
        "forced_bos_token_id": [strategy.forced_bos_token_id or 0],
        "forced_eos_token_id": strategy.forced_eos_token_id,
        "bad_words_ids": [id_ for ids in strategy.bad_words_ids for id_ in ids],
        "sequence_bias": [id_ for each in strategy.sequence_bias for id_ in each.ids],
    }
    for key, ids in named.items():
        for id_ in ids:
            require(
                0 <= id_ < vocab,
                f"{key} has the id {id_}, but {source} has only {vocab:,} tokens. Correct that among the "
                "decode settings, or in its generation_config.json.",
            )


def _announce(strategy: Strategy, own: Mapping[str, Any]) -> None:
    unset = Strategy()
    usual = ("eos_token_id", "decoder_start_token_id", "do_sample")
    changed = [key for key, value in vars(strategy).items() if value != getattr(unset, key)]
    if keys := [key for key in changed if key not in usual and own.get(key) is not None]:
        values = (f"{key} {getattr(strategy, key)}" for key in keys)
        log.info("Generating with %s.", ", ".join(values))
