"""The set-up that training and inference share: from a config to a tokenizer and the parts of a task."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.config.run_config import RunConfig
from meshloom.data.corpus import Corpus
from meshloom.errors import InputError, require
from meshloom.jobs.exact import computing_layout
from meshloom.jobs.kernels.choice import choose_kernel, has_grouped_kernel
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.mesh.placement import check_mesh
from meshloom.mesh.tuning import every_cpu_has_bfloat16, tuning
from meshloom.models.config import Head
from meshloom.models.registry import family_of
from meshloom.nn.context import Context
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.kept_files import KeptFiles
from meshloom.storage.files import cache_folder
from meshloom.tasks.features import Features, Records
from meshloom.tasks.registry import TASKS
from meshloom.tasks.task import Generation, Objective, Scores
from meshloom.tokenization.loading import load_tokenizer
from meshloom.tokenization.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Setup:
    config: RunConfig
    """With what was left to the data, the tokenizer and the hardware filled in."""
    ctx: Context
    tokenizer: Tokenizer
    features: Features[Any]
    objective: Objective[Any]
    scores: Scores[Any]
    generation: Generation[Any] | None


def open_features(config: RunConfig) -> Features[Any]:
    """The part of the task that reads data. A length or a mesh that cannot work is refused before that."""
    _check_length(config)
    layout = config.execution.layout
    layout.open()
    # Any vocabulary is padded to fit, so this need not wait for the tokenizer.
    any_vocab = config.model.vocab or 1 << 20
    check_mesh(layout, replace(config.model, vocab=any_vocab).abstract(Head("none")))
    return TASKS[config.recipe].features(
        config.task, config.data, config.model, cache_folder(config.cache), computing_layout(config, layout)
    )


def set_up(
    config: RunConfig,
    features: Features[Any],
    pretrained: PretrainedModel | None,
    records: Records | None,
    *,
    training: bool,
    run_tokenizer: Tokenizer | None = None,
    run_files: KeptFiles | None = None,
) -> Setup:
    """`records` decide the settings that follow from the data. The last two are of a run that goes on."""
    task = TASKS[config.recipe]
    if run_files is None:
        features = features.starting_from(pretrained.kept_files if pretrained else {})
    else:
        features = replace(features, kept_files=run_files)
    own_tokenizer = run_tokenizer
    # In inference, a named tokenizer may stand in for one that does not load.
    if pretrained and not run_tokenizer and (training or config.data.tokenizer is None):
        own_tokenizer = pretrained.tokenizer
    tokenizer = _choose_tokenizer(config, features, records, own_tokenizer, training=training)
    if run_tokenizer:  # It has the same ids, and the special tokens with which the run began.
        tokenizer = features.adapt_tokenizer(run_tokenizer)
    elif training:
        tokenizer = tokenizer.stopping_at_eos()
    tokenizer = tokenizer.parsing_control_tokens(config.data.parse_control_tokens)
    if records is not None:
        features = features.resolve(records, tokenizer, pretrained.head if pretrained else None)
        features = features.for_training(records) if training else features
    config = replace(config, task=features.config, data=features.data)
    config = with_dtype(_with_vocabulary(config, tokenizer, may_grow=training and features.adds_tokens))
    if config.train.dtype == "float16" and family_of(config.model).overflows_float16:
        log.warning(
            "The activations of %s overflow float16, and the loss then stops being a number. "
            "Use --dtype bfloat16.",
            config.model.architecture,
        )
    if config.train.dtype == "bfloat16" and not (on_accelerator() or every_cpu_has_bfloat16()):
        log.warning("This processor has no instructions for bfloat16, so --dtype float32 would be faster.")
    return Setup(
        config=config,
        ctx=make_context(config, features.layout, training=training),
        tokenizer=tokenizer,
        features=features,
        objective=task.objective(config.task, config.model),
        scores=task.scores(config.task, tokenizer),
        generation=task.generation(features, tokenizer) if task.generation else None,
    )


def with_dtype(config: RunConfig) -> RunConfig:
    if config.train.dtype != "auto":
        return config
    return replace(config, train=replace(config.train, dtype="bfloat16" if on_accelerator() else "float32"))


def make_context(config: RunConfig, layout: Layout, *, training: bool = True) -> Context:
    kernel = choose_kernel(config, backend=jax.default_backend(), training=training)
    dtype = jnp.dtype(config.train.dtype)
    unroll = kernel == "cudnn-dropout" or _unrolls(config, layout, training=training)
    saves_memory = goes_row_by_row(config, layout) and not unroll
    remat = "dots" if saves_memory and config.execution.remat == "none" else config.execution.remat
    grouped_kernel = has_grouped_kernel(config, backend=jax.default_backend())
    return Context(
        layout,
        dtype=dtype,
        remat=remat,
        kernel=kernel,
        grouped_kernel=grouped_kernel,
        unroll=unroll,
        saves_memory=saves_memory,
    )


def goes_row_by_row(config: RunConfig, layout: Layout) -> bool:
    """An accelerator needs many rows at once to be busy."""
    execution = config.execution
    is_plain = execution.packing and execution.microbatches == execution.steps_per_dispatch == 1
    return execution.row_by_row and is_plain and layout.size == 1 and tuning(layout).suits_single_rows


def _unrolls(config: RunConfig, layout: Layout, *, training: bool) -> bool:
    if config.execution.unroll != "auto":
        return config.execution.unroll
    if config.is_own or not training or config.execution.remat != "none" or goes_row_by_row(config, layout):
        return False
    device = tuning(layout)
    weights = round(config.model.flops_per_token(length=0) / 2)
    is_small = config.model.layers <= device.unrolled_layers and weights in device.unrolled_weights
    return is_small and (layout.size == 1 or device.unrolls_on_meshes)


def _check_length(config: RunConfig) -> None:
    model = config.model
    length = max(config.data.length, config.data.target_length or 0)
    fix = "Shorten it"
    if not config.init:
        fix += f", or add --set model.positions={model.positions - model.max_length + length}"
    require(
        length <= model.max_length,
        f"--length is {length}, but the model has {model.max_length} positions. {fix}.",
    )


def _choose_tokenizer(
    config: RunConfig,
    features: Features[Any],
    records: Records | None,
    own: Tokenizer | None,
    *,
    training: bool,
) -> Tokenizer:
    """The one that the config names, else the weights' `own`, else a new one.

    Training goes on from weights only with the tokenizer that they know.
    """
    name = config.data.tokenizer
    if name is None:
        if own is None and training and records is not None:
            is_prepared = isinstance(records, Corpus) and records.is_prepared
            own = features.train_tokenizer(records) if is_prepared or not config.init else None
        if own is None:
            flag = "--tokenizer" if training else "--set data.tokenizer=MODEL"
            raise InputError(f"{config.init} has no tokenizer. Name its own with {flag}.")
        return features.adapt_tokenizer(own)
    if own is None:
        return features.adapt_tokenizer(load_tokenizer(name, lowercase=config.data.lowercase))
    own = features.adapt_tokenizer(own)
    try:
        named = features.adapt_tokenizer(load_tokenizer(name, lowercase=config.data.lowercase))
    except InputError as error:
        log.warning("Using the copy in %s, because of this: %s", own.name, error)
        return own
    if own.is_earlier_reading_of(named):
        return own
    named = named.parsing_control_tokens(own.conventions.parse_control_tokens)
    require(
        named.fingerprint == own.fingerprint,
        f"The tokenizer has changed: {named.name} is not the one that the weights were trained with. "
        f"That one is in {own.name}, so name that, or none.",
    )
    return named


def _with_vocabulary(config: RunConfig, tokenizer: Tokenizer, *, may_grow: bool) -> RunConfig:
    model = config.model
    pad = family_of(model).fixed.get("pad_token_id")
    require(
        pad in (None, tokenizer.find("pad")),
        f"{model.architecture} needs a tokenizer whose padding has the id {pad}, unlike {tokenizer.name}. "
        "Use its own.",
    )
    require(
        not (config.init and tokenizer.sentinels and min(tokenizer.sentinels) == model.vocab),
        f"{config.init} has no sentinels in its vocabulary, and span corruption needs them. Start from a T5.",
    )
    vocab = model.vocab or tokenizer.size
    if may_grow:
        vocab = max(vocab, tokenizer.size)
    fix = "Use the model's own tokenizer"
    if not config.init:
        fix += f", or add --set model.vocab={tokenizer.size}"
    require(
        vocab >= tokenizer.size,
        f"The tokenizer has {tokenizer.size:,} tokens, so its ids go beyond the model's vocabulary "
        f"of {vocab}. {fix}.",
    )
    return replace(config, model=replace(model, vocab=vocab))
