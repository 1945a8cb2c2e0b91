"""Where a recipe's model comes from: the weights of `--init`, or a `--size`."""

import logging
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from meshloom.config.run_config import RunConfig
from meshloom.decode.config import DecodeConfig
from meshloom.errors import InputError, require, unknown
from meshloom.jobs.pretrained import open_pretrained
from meshloom.models.config import ModelConfig
from meshloom.models.family import Family
from meshloom.models.registry import FAMILIES, family_of, with_architecture
from meshloom.pretrained.configs import read_settings
from meshloom.pretrained.generation import settings_stated_by
from meshloom.recipes.options import Options, apply_options, init_of, stated_setting, with_saved_data
from meshloom.settings import flatten
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import PathLike
from meshloom.tasks.registry import TASKS
from meshloom.training.optimizers import OptimizerConfig

log = logging.getLogger(__name__)

_SAMPLE_DATA_STEPS = 200
_MAX_LORA_RATE = 1e-3
_BY_SHORT_NAME = {family.short_name: family for family in FAMILIES.values()}


def is_tiny(size: PathLike | None) -> bool:
    return size_name(size) == "tiny"


def size_name(size: PathLike | None) -> str:
    """Without the family that may come before it, as in llama-tiny."""
    name = os.fspath(size or "")
    family, _, rest = name.lower().partition("-")
    return rest if family in _BY_SHORT_NAME and not _config_file(name) else name.lower()


def pretrained_config(options: Options) -> ModelConfig | None:
    """Of the model that `--init` names, in whichever way that was given."""
    init = init_of(options)
    return None if init is None else open_pretrained(init).model


def chosen_family(config: RunConfig, options: Options, *, size: PathLike | None) -> Family:
    """The one that `--size` or a setting chooses, for a recipe whose defaults depend on that."""
    sized = {} if size is None else _size_settings(os.fspath(size), config, options)
    architecture = stated_setting(options, "model.architecture") or sized.get("model.architecture")
    return FAMILIES.get(str(architecture), family_of(config.model))


def finish(config: RunConfig, options: Options, *, size: PathLike | None) -> RunConfig:
    """A recipe's defaults with the user's options. The default length yields to a shorter model."""
    options = with_saved_data(options)
    require(size is None or not init_of(options), "--init brings its own size. Leave out --size.")
    if config.decode != DecodeConfig() and (init := init_of(options)):  # The model's own come first.
        config = config.override(dict.fromkeys(settings_stated_by(open_pretrained(init).generation), "auto"))
    sized = {} if size is None else _size_settings(os.fspath(size), config, options)
    chosen = apply_options(config, options, sized=sized)
    if chosen.wants_sample_data and config.train.steps:
        config = config.override({"train.steps": _SAMPLE_DATA_STEPS})
    if chosen.model.experts:
        _check_experts(chosen.model, options)
    if chosen.lora.rank:
        config = replace(config, optimizer=_for_lora(config.optimizer))
    data = replace(config.data, length=max(min(config.data.length, chosen.model.max_length), 8))
    return apply_options(replace(config, data=data), options, sized=sized)


def _check_experts(model: ModelConfig, options: Options) -> None:
    pretrained = pretrained_config(options)
    if pretrained and pretrained.experts != model.experts:
        raise InputError(
            f"model.experts is {model.experts}, but {init_of(options)} has {pretrained.experts or 'none'}. "
            "Leave the setting out, or start from random weights, with --size."
        )
    if pretrained and pretrained.architecture != model.architecture:
        raise InputError(
            f"{init_of(options)} is a {pretrained.architecture}, but model.architecture is "
            f"{model.architecture}. Leave the setting out."
        )
    if model.active_experts == 1 and model.normalizes_top_k:
        log.warning(
            "With one active expert, its share is always 1, so the task's loss does not train the router. "
            "For it to, use the architecture qwen3_moe, with --set model.normalize_top_k=false."
        )
    if not model.balance_loss and stated_setting(options, "model.balance_loss") is None:
        log.warning(
            "There is no balance loss, as the model's config does not turn it on. "
            "To even out the experts' load, add --set model.balance_loss=0.01."
        )


def _for_lora(optimizer: OptimizerConfig) -> OptimizerConfig:
    """LoRA learns best at about ten times the rate of full fine-tuning (Biderman et al., 2024)."""
    if optimizer.name == "adafactor":  # Its steps are relative to the weights, and B starts as zeros.
        return replace(optimizer, name="adamw", lr=_MAX_LORA_RATE)
    return replace(optimizer, lr=max(min(round(10 * optimizer.lr, 12), _MAX_LORA_RATE), optimizer.lr))


def _size_settings(name: str, config: RunConfig, options: Options) -> dict[str, Any]:
    sizes = _sizes(config, options)
    of_any_family = _sizes_with_their_families(config)
    if name.lower() in sizes:
        return _settings_of(sizes[name.lower()])
    path = _config_file(name)
    if name.lower() in of_any_family and not path:  # A model's folder is often called bert-tiny, too.
        model = of_any_family[name.lower()]
        return {"model.architecture": model.architecture, **_settings_of(model)}
    if not path:
        raise _unknown_size(name, config, [*sizes, *of_any_family])
    shape = read_settings(read_json_object(path), source=path)
    if shape.get("model.balance_loss") == 0:  # As released models have it. A new router needs one.
        del shape["model.balance_loss"]
    try:
        vocab = config.override(shape).model.vocab
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    # A tokenizer that is trained on the spot fills the model's vocabulary.
    return shape | ({"data.vocab_size": max(vocab, 100)} if vocab else {})


def _unknown_size(name: str, config: RunConfig, known: list[str]) -> InputError:
    """A family's sizes are listed, as the one with the most similar name may be ten times as large."""
    family = next((each for each in _BY_SHORT_NAME if f"{name.lower()}-".startswith(f"{each}-")), None)
    suitable = TASKS[config.recipe].families
    if family and _BY_SHORT_NAME[family].name not in suitable:
        return InputError(
            f"The recipe {config.recipe} is not for a {family}. It takes {', '.join(suitable)}."
        )
    if "/" in name or ("." in name and not family):
        return InputError(f"{name}: no model's config.json there. Check the path, or for weights use --init.")
    of_family = [each for each in known if each.startswith((f"{family}-", f"{family}_"))]
    if of_family:
        return InputError(f"Unknown size {name!r}. Choose from {', '.join(of_family)}.")
    return unknown("size", name, known)


def _config_file(name: str) -> Path | None:
    path = Path(name).expanduser()
    return next(filter(Path.is_file, (path, path / "bert_config.json", path / "config.json")), None)


def _settings_of(size: ModelConfig) -> dict[str, Any]:
    model = {name: value for name, value in asdict(size).items() if name in size.sized}
    # As with a config.json, this is the size of a tokenizer that is trained on the spot.
    return flatten({"model": model, "data": {"vocab_size": size.vocab} if size.vocab else {}})


def _sizes_with_their_families(config: RunConfig) -> dict[str, ModelConfig]:
    """Such as llama-8b, for each family that suits the recipe and has sizes of its own."""
    return {
        f"{FAMILIES[family].short_name}-{name}": size
        for family in TASKS[config.recipe].families
        for name, size in FAMILIES[family].sizes.items()
        if size.architecture == family
    }


def _sizes(config: RunConfig, options: Options) -> Mapping[str, ModelConfig]:
    """Those of the chosen architecture. The recipe's own come first, if they set the same things."""
    chosen = with_architecture(config.model, str(stated_setting(options, "model.architecture")))
    if chosen.sized == config.model.sized:
        return {**family_of(chosen).sizes, **family_of(config.model).sizes}
    return family_of(chosen).sizes
