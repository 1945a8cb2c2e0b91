"""A model's generation settings, as `transformers` finds them in a folder, and as an export states them."""

from collections.abc import Mapping
from typing import Any

from meshloom.storage.hub import model_file
from meshloom.storage.json_files import read_json_object

GENERATION = "generation_config.json"

_ID_KEYS = ("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id")
_TARGET_LENGTH = 256
_UNCHOSEN_LENGTH = "meshloom_target_length"

HONOURED = (
    *_ID_KEYS,
    "bad_words_ids",
    "begin_suppress_tokens",
    "do_sample",
    "early_stopping",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "length_penalty",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "min_p",
    "no_repeat_ngram_size",
    "num_beams",
    "remove_invalid_values",
    "renormalize_logits",
    "repetition_penalty",
    "sequence_bias",
    "stop_strings",
    "suppress_tokens",
    "temperature",
    "top_k",
    "top_p",
)
# Each with the value, besides null, at which it does nothing.
REFUSED: dict[str, Any] = {
    "assistant_ensemble_weight": None,
    "constraints": None,
    "dola_layers": None,
    "force_words_ids": None,
    "forced_decoder_ids": None,
    "guidance_scale": 1,
    "is_assistant": False,
    "max_time": None,
    "num_return_sequences": 1,
    "token_healing": False,
    "watermarking_config": None,
}
REFUSED_IN_SAMPLING: dict[str, Any] = {"epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "typical_p": 1}
REFUSED_IN_BEAM_SEARCH: dict[str, Any] = {"diversity_penalty": 0, "num_beam_groups": 1}
REFUSED_IN_GREEDY_SEARCH: dict[str, Any] = {"penalty_alpha": 0}
_KEYS = (*HONOURED, *REFUSED, *REFUSED_IN_SAMPLING, *REFUSED_IN_BEAM_SEARCH, *REFUSED_IN_GREEDY_SEARCH)

# The keys that each setting replaces. It is written as the first.
_KEYS_OF_SETTINGS = {
    "decode.beams": ("num_beams",),
    "decode.max_new_tokens": ("max_new_tokens", "max_length"),
    "decode.min_new_tokens": ("min_new_tokens", "min_length"),
    "decode.length_penalty": ("length_penalty",),
    "decode.early_stopping": ("early_stopping",),
    "decode.repetition_penalty": ("repetition_penalty",),
    "decode.no_repeat_ngram_size": ("no_repeat_ngram_size",),
    "decode.stop_strings": ("stop_strings",),
    "decode.eos_token_id": ("eos_token_id",),
    "decode.decoder_start_token_id": ("decoder_start_token_id",),
    "decode.forced_bos_token_id": ("forced_bos_token_id",),
    "decode.forced_eos_token_id": ("forced_eos_token_id",),
    "decode.suppress_tokens": ("suppress_tokens",),
    "decode.begin_suppress_tokens": ("begin_suppress_tokens",),
}


def read_generation(folder: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """As in `transformers`, config.json counts only where there is no generation_config.json."""
    file = model_file(folder, GENERATION)
    if not file:
        stated = {key: config[key] for key in _KEYS if config.get(key) is not None}
        if config.get("force_bos_token_to_be_generated"):  # The first BART models say it so.
            stated["forced_bos_token_id"] = config.get("bos_token_id")
        return stated
    stated = read_json_object(file)
    unchosen = stated.pop(_UNCHOSEN_LENGTH, None)
    if unchosen and stated.get("max_new_tokens") == unchosen:
        del stated["max_new_tokens"]  # The export only repeated the target length, which may now change.
    return stated


def settings_stated_by(generation: Mapping[str, Any]) -> list[str]:
    """The `decode.` settings for which a model has values of its own."""
    return [
        setting
        for setting, keys in _KEYS_OF_SETTINGS.items()
        if any(generation.get(key) is not None for key in keys)
    ]


def with_settings(own: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """A model's `own` generation settings, but for those that the `decode.` settings choose."""
    stated = dict(own)
    if not settings.get("decode.from_model", True):
        stated = {key: value for key, value in own.items() if key in _ID_KEYS}
    for setting, keys in _KEYS_OF_SETTINGS.items():
        value = settings.get(setting, "auto")
        if value == "auto":
            continue
        stated = {key: each for key, each in stated.items() if key not in keys}
        if value not in (None, (), []):
            stated[keys[0]] = value
    return stated


def start_token(generation: Mapping[str, Any]) -> Any:
    """The one that an encoder-decoder's decoder reads first, if the settings name it."""
    start = generation.get("decoder_start_token_id")
    return generation.get("bos_token_id") if start is None else start


def unsupported_keys(generation: Mapping[str, Any]) -> list[str]:
    """Those that would change the text in `transformers`, and that nothing here follows."""
    refused = REFUSED_IN_GREEDY_SEARCH
    if generation.get("do_sample"):
        refused = REFUSED_IN_SAMPLING
    elif generation.get("num_beams") not in (None, 1):
        refused = REFUSED_IN_BEAM_SEARCH
    keys = [key for key, unset in (REFUSED | refused).items() if generation.get(key) not in (None, unset)]
    if generation.get("cache_implementation") == "quantized":  # The other caches change only the speed.
        keys.append("cache_implementation")
    return keys


def exported_generation(
    own: Mapping[str, Any], config: Mapping[str, Any], settings: Mapping[str, Any], stop_ids: tuple[int, ...]
) -> dict[str, Any]:
    """A model's `own` settings, with the ids of its exported `config`, and what `settings` chose."""
    stated = {key: config[key] for key in _ID_KEYS if config.get(key) is not None} | dict(own)
    stated.pop("_from_model_config", None)  # With that, `transformers` 4 may go by config.json instead.
    is_encoder_decoder = config.get("decoder_start_token_id") is not None
    if is_encoder_decoder and start_token(own) is not None:
        stated["decoder_start_token_id"] = start_token(own)
    if stop_ids:
        stated["eos_token_id"] = list(stop_ids) if len(stop_ids) > 1 else stop_ids[0]
    stated = with_settings(stated, settings)
    if settings.get("decode.beams") == 1:  # `transformers` will not save these without beams.
        stated.pop("length_penalty", None)
        stated.pop("early_stopping", None)
    # Left without a length, `transformers` stops after 20 tokens.
    if is_encoder_decoder and not (stated.get("max_new_tokens") or stated.get("max_length")):
        stated["max_new_tokens"] = stated[_UNCHOSEN_LENGTH] = _target_length(config, settings)
    return stated


def _target_length(config: Mapping[str, Any], settings: Mapping[str, Any]) -> int:
    usual = min(_TARGET_LENGTH, config.get("max_position_embeddings") or _TARGET_LENGTH)
    return settings.get("data.target_length") or settings.get("data.length") or usual
