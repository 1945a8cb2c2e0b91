"""Checking that a model, a tokenizer and the devices fit one another, for training and for use alike."""

import logging
from dataclasses import replace

import jax
import jax.numpy as jnp

from meshloom.data.files import cache_folder
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import require
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.models.heads import Head, abstract_model
from meshloom.nn.context import Context
from meshloom.runs.config import RunConfig

log = logging.getLogger(__name__)


def open_layout(config: RunConfig) -> Layout:
    model, length = config.model, max(config.data.length, config.data.target_length or 0)
    require(
        length <= model.max_length,
        f"--length is {length}, but the model has {model.max_length} positions. Shorten it"
        + (
            "."
            if config.init
            else f", or add --set model.positions={model.positions - model.max_length + length}."
        ),
    )
    layout = config.execution.layout
    layout.open()
    # Any vocabulary is padded to fit, so this need not wait for the tokenizer.
    layout.check(abstract_model(replace(model, vocab=1), Head("none")))
    return layout


def with_vocabulary_and_dtype(config: RunConfig, *, tokenizer: Tokenizer) -> RunConfig:
    vocab = tokenizer.size
    require(
        not config.model.architecture.endswith("roberta") or tokenizer.find("pad") == 1,
        f"RoBERTa needs a tokenizer whose padding has the id 1, unlike {tokenizer.name}. Use its own.",
    )
    require(
        not (config.init and tokenizer.sentinels and min(tokenizer.sentinels) == config.model.vocab),
        f"{config.init} has no sentinels in its vocabulary, and span corruption needs them. Start from a T5.",
    )
    require(
        (config.model.vocab or vocab) >= vocab,
        f"The tokenizer has {vocab:,} tokens, so its ids go beyond the model's vocabulary of "
        f"{config.model.vocab}. Use the model's own tokenizer"
        + ("." if config.init else f", or add --set model.vocab={vocab}."),
    )
    dtype = config.train.dtype
    if dtype == "auto":
        dtype = "bfloat16" if on_accelerator() else "float32"
    if dtype == "float16" and config.model.architecture == "t5":
        log.warning(
            "T5's activations overflow float16, and its loss then stops being a number. Use --dtype bfloat16."
        )
    model, train = (
        replace(config.model, vocab=config.model.vocab or vocab),
        replace(config.train, dtype=dtype),
    )
    return replace(config, model=model, train=train)


def make_context(config: RunConfig, layout: Layout) -> Context:
    return Context(layout, dtype=jnp.dtype(config.train.dtype), remat=config.execution.remat)


def keep_compiled_programs(cache: str | None) -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache) / "compiled"))
