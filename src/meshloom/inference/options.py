"""The config with which a pretrained model is used: what it was trained with, and then the user's options."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from meshloom import settings
from meshloom.config.run_config import RunConfig, blank_config
from meshloom.decode.config import FLAGS, SAMPLING
from meshloom.errors import InputError, require, unknown, unknown_option
from meshloom.models.config import HeadKind
from meshloom.models.encoder_decoder import EncoderDecoderConfig
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.sentence.cross_encoder import is_cross_encoder, require_one_score
from meshloom.rundir.formats import with_released_defaults
from meshloom.storage.paths import PathLike
from meshloom.tasks.embed.config import has_pooling, is_embedding_model
from meshloom.tasks.registry import TASKS
from meshloom.tasks.shared.user_code import unconfirmed, without_code

log = logging.getLogger(__name__)


class Options(TypedDict, total=False):
    recipe: str
    """For a model whose config does not say what its head is for."""
    chat: bool
    """Whether texts go through the model's chat template. It stands for that recipe."""
    system: str
    batch: int
    length: int
    target_length: int
    target_data: PathLike | Sequence[PathLike]
    index: PathLike
    dtype: str
    mesh: str
    devices: int
    rules: str
    microbatches: int
    deterministic: bool
    cache: PathLike
    max_new_tokens: int
    min_new_tokens: int
    beams: int
    length_penalty: float
    repetition_penalty: float
    no_repeat_ngram_size: int
    stop_strings: str | Sequence[str]
    sample: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    set: Mapping[str, Any]


KEYS = {
    "batch": "eval.batch",
    "length": "data.length",
    "target_length": "data.target_length",
    "target_data": "data.target_paths",
    "index": "task.index",
    "system": "task.system",
    "dtype": "train.dtype",
    "cache": "cache",
    **{name: f"execution.{name}" for name in ("mesh", "devices", "rules", "microbatches", "deterministic")},
    **{name: f"decode.{name}" for name in FLAGS},
}
_OF_ANY_CHAT = ("decode.", "data.text_field", "task.system", "task.merge_system", "task.template_variables")
_TOKENS_IN_A_BATCH = 1 << 13


def as_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    given = {
        name: value for name, value in options.items() if value is not None and name not in ("recipe", "chat")
    }
    changes = settings.flatten(given.pop("set", {}))
    for name in given:
        if name not in KEYS:
            raise unknown_option(name, Options.__annotations__)
    if isinstance(given.get("stop_strings"), str):  # As a setting, "none" and "auto" would mean more.
        given["stop_strings"] = [given["stop_strings"]]
    if not given.get("sample"):
        given.pop("sample", None)
    changes = {KEYS[name]: value for name, value in given.items()} | changes
    if "task.index" in changes:  # What a model records of its own index does not hold for another.
        changes = {"task.search": "auto", "task.encoder": None} | changes
    asks_for_sampling = any(f"decode.{name}" in changes for name in ("sample", *SAMPLING))
    if asks_for_sampling:  # A model may record a beam search.
        changes = {"decode.beams": 1} | changes
    return changes


def chosen_recipe(options: Mapping[str, Any]) -> str | None:
    recipe = options.get("recipe")
    if options.get("chat") or options.get("system") is not None:
        require(
            recipe in (None, "chat"), f"--chat and --system are not for the recipe {recipe}. Leave it out."
        )
        return "chat"
    return recipe


def implied_recipe(pretrained: PretrainedModel, changes: Mapping[str, Any]) -> str | None:
    """A setting that only a reranker has, such as an index, says what a cross-encoder is wanted for."""
    has_own = not settings.keys(TASKS["rerank"].config(), prefix="task.").keys().isdisjoint(changes)
    return "rerank" if has_own and is_cross_encoder(pretrained) else None


def inference_config(
    pretrained: PretrainedModel,
    changes: Mapping[str, Any],
    *,
    recipe: str | None,
    generates: bool,
    chosen: str | None = None,
) -> RunConfig:
    """`chosen` is the user's recipe, which a loaded model leaves for another in order to `score`, say."""
    flags = unconfirmed(pretrained.settings, changes)
    if flags:
        log.warning(
            "%s names Python code, which is left out. If you trust it, add %s", pretrained.name, flags
        )
    if recipe is None and pretrained.head.kind == "none" and not has_pooling(pretrained):
        require(pretrained.model.structure != "encoder-decoder", not_fine_tuned(pretrained))
        require(generates, f"{not_fine_tuned(pretrained)} To score its vectors, add --recipe embed.")
        log.warning("%s Until then it gives only vectors.", not_fine_tuned(pretrained))
    config = _as_trained(pretrained, recipe, generates=generates)
    changes = _without_those_of(chosen or _recipe_of(pretrained), changes, config)
    stated = {*changes, *pretrained.settings}
    if config.recipe == "classify" and stated.isdisjoint(["data.length", "data.tokenizer"]):
        config = _within_tokenizer_limit(config, pretrained)
    for key in changes:
        is_misspelt = key.partition(".")[0] not in RunConfig.__annotations__  # `override` will say so.
        require(
            is_misspelt or settings.INFERENCE in settings.traits(config, key),
            f"{key} is a setting for training, and would do nothing here. Leave it out.",
        )
    return config.override(changes)


def _without_those_of(recipe: str, changes: Mapping[str, Any], config: RunConfig) -> dict[str, Any]:
    """Without the settings that only this recipe has, where the config is of another."""
    if recipe not in ("chat", "dpo") and config.recipe not in ("embed", "rerank"):
        return dict(changes)
    others = settings.keys(TASKS[recipe].config(), prefix="task.").keys() - settings.keys(config).keys()
    return {key: value for key, value in changes.items() if key not in others}


def _within_tokenizer_limit(config: RunConfig, pretrained: PretrainedModel) -> RunConfig:
    """`transformers` truncates a text to the tokenizer's model_max_length, even if the model takes more."""
    limit = pretrained.tokenizer and pretrained.tokenizer.conventions.max_length
    return config.override({"data.length": min(config.data.length, limit)}) if limit else config


def not_fine_tuned(pretrained: PretrainedModel) -> str:
    return (
        f"{pretrained.name} has no head for one class, tag, answer or next token. Fine-tune it first, as in "
        f"`meshloom train classify --init {pretrained.name} --data FILE`."
    )


def _as_trained(pretrained: PretrainedModel, recipe: str | None, *, generates: bool) -> RunConfig:
    """The settings that a model was trained with, as far as it says."""
    head = pretrained.head
    own_recipe = _recipe_of(pretrained)
    recipe = recipe_for(pretrained, recipe, generates=generates)
    if recipe not in TASKS:
        raise unknown("recipe", recipe, TASKS)
    _require_head(pretrained, recipe)
    stated_by_files = TASKS[recipe].settings_of(pretrained)
    config = replace(blank_config(recipe), model=pretrained.model)
    max_length = pretrained.model.max_length
    length = min(TASKS[recipe].default_length or max_length, max_length)
    if head.kind == "seq2seq" and max_length < EncoderDecoderConfig.positions:
        length = max_length  # A table of positions says what length the model was trained with.
    chosen: dict[str, Any] = {
        "data.length": length,
        "data.verbatim": head.kind == "lm",
        "init": pretrained.name,
        **TASKS[recipe].inference_defaults(head),
    }
    if recipe == own_recipe and pretrained.settings:
        chosen |= without_code(config.exported(with_released_defaults(pretrained.settings)))
    elif own_recipe in ("chat", "dpo"):
        shared = {key: x for key, x in pretrained.settings.items() if key.startswith(_OF_ANY_CHAT)}
        chosen |= {key: x for key, x in shared.items() if key in settings.keys(config)}
    elif head.kind == "seq2seq" and recipe != "t5-pretrain":
        chosen["data.target_length"] = min(length, 256)
    try:
        config = config.override({**chosen, **stated_by_files})
    except InputError as error:
        raise InputError(f"{pretrained.name}: {error}") from None
    # A step of decoding reads all the weights, for however few rows.
    smallest = 32 if head.kind == "seq2seq" else 8
    return config.override({"eval.batch": min(max(_TOKENS_IN_A_BATCH // config.data.length, smallest), 64)})


def _require_head(pretrained: PretrainedModel, recipe: str) -> None:
    kind = pretrained.head.kind
    if recipe == "rerank":
        require_one_score(pretrained)
    elif recipe != "embed":
        require(kind != "none", not_fine_tuned(pretrained))
        heads = {TASKS[recipe].head, TASKS[_usual_recipe(kind)].head}
        require(
            len(heads) == 1 or heads == {"classify", "tag"},  # Those are alike.
            f"{pretrained.name} has no head for {recipe}. "
            f"Leave --recipe out, or fine-tune it with `train {recipe}`.",
        )


def recipe_for(pretrained: PretrainedModel, chosen: str | None, *, generates: bool) -> str:
    own = _recipe_of(pretrained)
    if generates and own == "dpo" and pretrained.settings.get("task.plain_text"):
        return chosen or "lm"
    predicting = TASKS[own].predicts_as or own
    return chosen or (predicting if generates else own)


def _recipe_of(pretrained: PretrainedModel) -> str:
    """The one that it records, if that goes with its head, or else the usual one for the head."""
    kind = pretrained.head.kind
    recorded = TASKS.get(str(pretrained.settings.get("recipe")))
    if recorded and recorded.head == kind:
        return recorded.name
    # A decoder with tied embeddings always seems to have a language model's head.
    if kind in ("lm", "masked-lm", "pretraining") and is_embedding_model(pretrained):
        return "embed"
    return _usual_recipe(kind)


def _usual_recipe(kind: HeadKind) -> str:
    return {"pretraining": "bert-pretrain", "masked-lm": "bert-pretrain", "none": "embed"}.get(kind, kind)
