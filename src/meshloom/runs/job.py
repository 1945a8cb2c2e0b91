"""A config made ready to run. Whatever can be wrong with one is found here, before anything is compiled."""

import functools
import logging
import math
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp

from meshloom.data.batches import Batches, Examples
from meshloom.data.corpus import Corpus
from meshloom.data.files import cache_folder
from meshloom.data.locations import absolute, locate
from meshloom.data.store import Store
from meshloom.data.tokenizer import Tokenizer
from meshloom.errors import InputError, require, unknown
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import cast
from meshloom.models.bert import PretrainingBert
from meshloom.nn.context import Context
from meshloom.runs.config import FORMAT, RunConfig
from meshloom.runs.periods import MAX_STEPS
from meshloom.tasks.pretraining.task import (
    check_masking_applies,
    make_examples,
    pretraining_loss,
    score_names,
)
from meshloom.training.loop import Trainer
from meshloom.training.optimizers import make_optimizer
from meshloom.training.state import State, abstract_state, init

log = logging.getLogger(__name__)

_LIBRARIES = ("meshloom", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint", "tokenizers")
_EVAL_SEED = 0  # Not the run's seed, so that the scores of different runs compare.


class Job:
    def __init__(self, config: RunConfig, *, tokenizer: Tokenizer | None = None) -> None:
        """`tokenizer` is the one that belongs to the weights, when the job starts from some."""
        self.cache = cache_folder(config.cache)
        self.layout = Layout(config.execution.mesh, config.execution.devices)
        _check_model(config, self.layout)
        _check_best(config)
        corpus = Corpus(config.data.paths, config.data, cache=self.cache)
        held_out = {
            name: Corpus(paths, config.data, cache=self.cache) for name, paths in config.eval.datasets.items()
        }

        self.tokenizer = _confirm(tokenizer, corpus) if tokenizer else corpus.tokenizer()
        self.config = config = _resolve(config, vocab=self.tokenizer.size)
        self.store = corpus.store(self.tokenizer)
        check_masking_applies(self.store, config.task)
        self.batches = self._training_batches(self._examples(self.store, "Training"))
        self.steps = len(self.batches)
        # In steps, so that making the run longer does not bring the warm-up back.
        optimizer = replace(config.optimizer, warmup=config.optimizer.warmup_steps(self.steps))
        self.config = replace(config, optimizer=optimizer)
        self.eval_batches = {
            name: self._eval_batches(self._examples(each.store(self.tokenizer), f"Evaluating ({name})"))
            for name, each in held_out.items()
        }
        require(
            config.execution.profiled.start <= self.steps,
            f"execution.profile is {config.execution.profile}, but the run has {self.steps} steps.",
        )
        self.loss = functools.partial(pretraining_loss, next_sentence=config.task.next_sentence)
        self.ctx = Context(self.layout, dtype=jnp.dtype(config.train.dtype), remat=config.execution.remat)
        self._optimizer = make_optimizer(optimizer, steps=self.steps)

    def initial_state(self) -> State:
        return init(self._make_model, self._optimizer, self.layout, seed=self.config.train.seed)

    def abstract_state(self) -> State:
        return abstract_state(self._make_model, self._optimizer, self.layout)

    def trainer(self) -> Trainer:
        return Trainer(
            self.loss,
            self.ctx,
            guard=self.config.train.guard(clip=self.config.optimizer.clip),
            steps_per_dispatch=self.config.execution.steps_per_dispatch,
            deterministic=self.config.execution.deterministic,
        )

    def description(self) -> dict[str, Any]:
        """The content of config.json."""
        return {
            **describe(self.config),
            "versions": {name: version(name) for name in _LIBRARIES},
            "fingerprints": {"data": self.store.fingerprint, "tokenizer": self.tokenizer.fingerprint},
        }

    def _make_model(self, key: jax.Array) -> PretrainingBert:
        return cast(PretrainingBert.init(key, self.config.model), self.config.train.weight_dtype)

    def _examples(self, store: Store, use: str) -> Examples:
        config = self.config
        examples = make_examples(
            store, self.tokenizer, config.task, length=config.data.length, cache=self.cache
        )
        require(len(examples), f"{use}: the data gives {examples}. Check it with `meshloom data preview`.")
        log.info("%s on %s.", use, examples)
        return examples

    def _training_batches(self, examples: Examples) -> Batches:
        train = self.config.train
        total = (
            train.steps * train.batch
            if train.steps
            else math.ceil(round((train.epochs or 0) * len(examples), 6))
        )
        require(
            0 < total <= MAX_STEPS * train.batch,
            f"train.epochs is {train.epochs}, which gives no step or more than {MAX_STEPS:,}.",
        )
        return self._batches(examples, size=train.batch, total=total, seed=train.seed)

    def _eval_batches(self, examples: Examples) -> Batches:
        config = self.config
        total = min(len(examples), config.eval.max_examples or len(examples))
        return self._batches(
            examples, size=config.eval.batch or config.train.batch, total=total, seed=_EVAL_SEED
        )

    def _batches(self, examples: Examples, *, size: int, total: int, seed: int) -> Batches:
        execution = self.config.execution
        return Batches(
            examples,
            size=size,
            total=total,
            seed=seed,
            packed=execution.packing,
            passes=min(execution.microbatches, size),
            shards=self.layout.batch_shards,
            own=self.layout.own_shards,
        )


def describe(config: RunConfig) -> dict[str, Any]:
    """A config as JSON. It leaves out `out`, so that repeating a run does not write over it."""
    return {"format": FORMAT, **{key: value for key, value in asdict(config).items() if key != "out"}}


def _check_model(config: RunConfig, layout: Layout) -> None:
    model, length = config.model, config.data.length
    require(
        length <= model.positions,
        f"--length is {length}, but the model has {model.positions} positions. "
        f"Shorten it, or add --set model.positions={length}.",
    )
    require(model.types >= 2, f"model.types is {model.types}, but a pair of texts needs 2.")
    layout.open()
    # Any vocabulary is padded to fit, so this need not wait for the tokenizer.
    layout.check(jax.eval_shape(lambda: PretrainingBert.init(jax.random.key(0), replace(model, vocab=1))))


def _confirm(tokenizer: Tokenizer, corpus: Corpus) -> Tokenizer:
    """The weights' own tokenizer, once any that the config names has proved to be the same."""
    try:
        named = tokenizer if corpus.config.tokenizer is None else corpus.tokenizer()
    except InputError as error:
        log.warning("Using the copy in %s, because of this: %s", tokenizer.name, error)
        return tokenizer
    require(
        named.fingerprint == tokenizer.fingerprint,
        f"The tokenizer has changed: {named.name} is not the one that the weights were trained with. "
        f"That one is in {tokenizer.name}, so name that, or none.",
    )
    return tokenizer


def _check_best(config: RunConfig) -> None:
    scores = score_names(config.task)
    known = [*scores, *(f"{dataset}/{name}" for dataset in config.eval.datasets for name in scores)]
    if config.checkpoint.best not in (None, *known):
        raise unknown("checkpoint.best", str(config.checkpoint.best), known)


def _resolve(config: RunConfig, *, vocab: int) -> RunConfig:
    """Fill in what was left to the tokenizer, the hardware or the working folder."""
    require(
        (config.model.vocab or vocab) >= vocab,
        f"The tokenizer has {vocab:,} tokens, so its ids go beyond the model's vocabulary of "
        f"{config.model.vocab}. Use the model's own tokenizer, or add --set model.vocab={vocab}.",
    )
    dtype, tokenizer = config.train.dtype, config.data.tokenizer
    if dtype == "auto":
        dtype = "bfloat16" if on_accelerator() else "float32"
    if tokenizer is not None and locate(tokenizer).exists():
        tokenizer = absolute(tokenizer)
    held_out = [f"{name}={absolute(path)}" for name, paths in config.eval.datasets.items() for path in paths]
    return replace(
        config,
        model=replace(config.model, vocab=config.model.vocab or vocab),
        data=replace(config.data, paths=tuple(map(absolute, config.data.paths)), tokenizer=tokenizer),
        optimizer=config.optimizer.with_defaults(),
        train=replace(config.train, dtype=dtype),
        eval=replace(config.eval, data=tuple(held_out)),
        init=config.init and absolute(config.init),
    )
