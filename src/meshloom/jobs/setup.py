"""Checking that a model, a tokenizer and the devices fit one another, for training and for use alike."""

import logging
from dataclasses import replace

import jax
import jax.numpy as jnp

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.freezing import choose_frozen
from meshloom.jobs.kernels import choose_kernel
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import cast
from meshloom.mesh.placement import check_mesh, check_rules, idle_axes, padded_shapes
from meshloom.models.heads import Head, Model, abstract_model, make_model
from meshloom.nn.context import Context
from meshloom.pretrained.configs import FAMILIES
from meshloom.storage.files import cache_folder
from meshloom.tokenization.tokenizer import Tokenizer
from meshloom.training.optimizers import make_optimizer
from meshloom.training.state import Blueprint

log = logging.getLogger(__name__)


def open_layout(config: RunConfig) -> Layout:
    model = config.model
    length = max(config.data.length, config.data.target_length or 0)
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
    check_mesh(layout, abstract_model(replace(model, vocab=1), Head("none")))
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
    config = with_dtype(config)
    if config.train.dtype == "float16" and config.model.architecture == "t5":
        log.warning(
            "T5's activations overflow float16, and its loss then stops being a number. Use --dtype bfloat16."
        )
    return replace(config, model=replace(config.model, vocab=config.model.vocab or vocab))


def with_dtype(config: RunConfig) -> RunConfig:
    if config.train.dtype != "auto":
        return config
    return replace(config, train=replace(config.train, dtype="bfloat16" if on_accelerator() else "float32"))


def blueprint(config: RunConfig, head: Head, layout: Layout, *, steps: int) -> Blueprint:
    def make(key: jax.Array) -> Model:
        return cast(make_model(key, config.model, head), config.train.weight_dtype)

    model = abstract_model(config.model, head)
    check_rules(layout, model)
    if layout.rules and (idle := idle_axes(layout, padded_shapes(layout, model), "batch", "seq")):
        log.warning("With these rules, the mesh's %s splits nothing.", " and ".join(idle))
    frozen = choose_frozen(config.train.freeze, FAMILIES[config.model.architecture].stored(model, head.kind))
    return Blueprint(make, make_optimizer(config.optimizer, steps=steps), layout, frozen)


def make_context(config: RunConfig, layout: Layout, *, training: bool = True) -> Context:
    kernel = choose_kernel(config, backend=jax.default_backend(), training=training)
    return Context(layout, dtype=jnp.dtype(config.train.dtype), remat=config.execution.remat, kernel=kernel)


def keep_compiled_programs(cache: str | None) -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder(cache) / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
