"""Optimizers and learning-rate schedules, from their settings."""

import logging
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from meshloom.errors import require
from meshloom.mesh.devices import on_accelerator
from meshloom.mesh.layout import Layout
from meshloom.mesh.param import Param, map_params
from meshloom.settings import ADJUSTABLE, DECIDED_ONCE
from meshloom.training.layerwise import scale_by_adafactor, scale_by_trust_ratio
from meshloom.training.muon import scale_by_muon

log = logging.getLogger(__name__)

Schedule = Literal["linear", "polynomial", "cosine", "inverse-sqrt", "constant"]

_DEFAULT_POWER = 2.0
_ADAM = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-6}
_TRANSFORMER_ADAM = {"beta2": 0.98, "epsilon": 1e-9, "weight_decay": 0.0}  # Vaswani et al. (2017).
_DEFAULTS: dict[str, dict[str, Any]] = {
    "adamw": {**_ADAM, "weight_decay": 0.01},
    "adam": {**_ADAM, "weight_decay": 0.0},
    "lamb": {**_ADAM, "weight_decay": 0.01},
    "muon": {**_ADAM, "weight_decay": 0.01, "momentum": 0.95},
    "adafactor": {
        "decay": 0.8,
        "step_offset": 0,
        "epsilon": 1e-30,
        "weight_decay": 0.0,
        "scale_parameter": True,
        "min_factored_size": 128,
    },
    "sgd": {"momentum": 0.0, "weight_decay": 0.0},
}


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: Literal["adamw", "adam", "lamb", "muon", "adafactor", "sgd"] = "adamw"
    lr: Annotated[float, ADJUSTABLE] = 1e-4
    schedule: Annotated[Schedule, ADJUSTABLE] = "linear"
    warmup: Annotated[float, ADJUSTABLE] = 0.01
    """Steps, or if below 1 a fraction of the run."""
    warmup_from_zero: Annotated[bool, ADJUSTABLE] = False
    """Whether the first step has the rate 0, so that the peak comes a step later."""
    decay_from_start: Annotated[bool, ADJUSTABLE] = False
    """Whether the decay spans the whole run, so that the rate drops where the warm-up ends."""
    end_lr: Annotated[float, ADJUSTABLE] = 0.0
    power: Annotated[float | None, ADJUSTABLE] = None
    """Of the polynomial schedule, whose default is 2."""
    clip: Annotated[float | None, ADJUSTABLE] = 1.0
    # Each optimizer has its own defaults for those of these that it takes.
    weight_decay: Annotated[float | None, ADJUSTABLE] = None
    beta1: Annotated[float | None, ADJUSTABLE] = None
    beta2: Annotated[float | None, ADJUSTABLE] = None
    epsilon: Annotated[float | None, ADJUSTABLE] = None
    momentum: float | None = None
    decay: Annotated[float | None, ADJUSTABLE] = None
    step_offset: int | None = None
    scale_parameter: Annotated[bool | None, ADJUSTABLE] = None
    min_factored_size: int | None = None
    epsilon_hat: Annotated[bool, ADJUSTABLE] = False
    """Whether Adam adds epsilon before it corrects the second moment's bias, as TensorFlow's does."""
    trust_ratio: Annotated[Literal["auto", "matrices", "all"], ADJUSTABLE, DECIDED_ONCE] = "auto"
    """The weights to which LAMB applies it. In a new run, "auto" is the matrices."""
    adam_defaults: Annotated[Literal["auto", "bert", "transformer"], ADJUSTABLE, DECIDED_ONCE] = "bert"
    """Whose values adam and adamw take for what is unset. In a new run, "auto" is the Transformer's."""

    def __post_init__(self) -> None:
        def check(names: str, valid: Any, rule: str) -> None:
            for name in names.split():
                value = getattr(self, name)
                require(value is None or valid(value), f"optimizer.{name} is {value}. It must be {rule}.")

        check("lr end_lr weight_decay", lambda x: x >= 0, "0 or more")
        check("power epsilon decay min_factored_size", lambda x: x > 0, "above 0")
        check("clip", lambda x: x > 0, "above 0, or none for no clipping")
        check("beta1 beta2 momentum", lambda x: 0 <= x < 1, "at least 0, and below 1")
        check("warmup", lambda x: 0 <= x < 1 or (x > 0 and x % 1 == 0), "whole steps, or a fraction below 1")
        check("end_lr", lambda x: x <= self.lr, f"at most the peak rate, {self.lr}")
        others = {name for defaults in _DEFAULTS.values() for name in defaults} - set(_DEFAULTS[self.name])
        check(" ".join(sorted(others)), lambda _: False, f"none, as {self.name} has no such setting")
        if "beta2" not in _DEFAULTS[self.name]:
            check("epsilon_hat", lambda x: not x, f"false, as {self.name} has no such setting")

    def warmup_steps(self, steps: int) -> int:
        return round(self.warmup * steps if self.warmup < 1 else self.warmup)

    @property
    def may_overflow(self) -> bool:
        """Whether an update can overflow float32 weights, given a gradient whose square is finite.

        Within these bounds AdamW's step is below 2e29, which cannot round the largest float up. Muon's is
        smaller still.
        """
        settings: Any = self.with_defaults()
        if self.name not in ("adamw", "muon"):
            return True
        return max(settings.lr, settings.weight_decay) > 1 or settings.epsilon < 1e-10

    def resolved(self, steps: int) -> Self:
        """As a run records it. The warm-up is in steps, so that a longer run does not bring it back."""
        is_polynomial = self.schedule == "polynomial"
        if self.power is not None and not is_polynomial:
            log.warning(
                "optimizer.power is ignored, as the schedule is %s. "
                "For it to count, --set optimizer.schedule=polynomial.",
                self.schedule,
            )
        if self.end_lr and self.schedule == "constant":
            log.warning("optimizer.end_lr is ignored, as the schedule is constant.")
        if self.decay_from_start and self.schedule in ("constant", "inverse-sqrt"):
            log.warning("optimizer.decay_from_start is ignored, as the schedule is %s.", self.schedule)
        if self.trust_ratio != "auto" and self.name != "lamb":
            log.warning("optimizer.trust_ratio is ignored, as the optimizer is %s, and not lamb.", self.name)
        power = (self.power or _DEFAULT_POWER) if is_polynomial else None
        return replace(self.with_defaults(), warmup=self.warmup_steps(steps), power=power)

    def with_defaults(self) -> Self:
        defaults = _DEFAULTS[self.name]
        if self.name in ("adam", "adamw") and self.adam_defaults != "bert":
            defaults = defaults | _TRANSFORMER_ADAM
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        if self.adam_defaults == "auto":
            unset["adam_defaults"] = "transformer"
        if self.trust_ratio == "auto" and self.name == "lamb":
            unset["trust_ratio"] = "matrices"
        return replace(self, **unset)


def make_schedule(config: OptimizerConfig, *, steps: int) -> optax.Schedule:
    """The rate after a number of steps. Warm-up ends on the peak, and the decay on `end_lr` after `steps`."""
    warmup = config.warmup_steps(steps)
    decay_start = 0 if config.decay_from_start else warmup

    def rate(done: jax.Array) -> jax.Array:
        count = done if config.warmup_from_zero else done + 1
        progress = jnp.clip((done - decay_start) / max(steps - decay_start, 1), 0, 1)
        match config.schedule:
            case "linear":
                factor = 1 - progress
            case "polynomial":
                factor = (1 - progress) ** (config.power or _DEFAULT_POWER)
            case "cosine":
                factor = (1 + jnp.cos(jnp.pi * progress)) / 2
            case "constant":
                factor = jnp.ones_like(progress)
            case "inverse-sqrt":
                factor = jnp.sqrt(max(warmup, 1) / jnp.maximum(count, 1))
        decayed = config.end_lr + (config.lr - config.end_lr) * factor
        if config.schedule == "inverse-sqrt":  # It has no end, so the end rate is a floor.
            decayed = jnp.maximum(config.lr * factor, config.end_lr)
        return jnp.where(done < warmup, config.lr * count / max(warmup, 1), decayed)

    return rate


def make_optimizer(
    config: OptimizerConfig, *, steps: int, layout: Layout | None = None, dtype: str | None = None
) -> optax.GradientTransformationExtraArgs:
    """For a model whose weights are all Params. Clipping is left to the step, which has the norm at hand.

    `dtype` is what the model computes in.
    """
    settings: Any = config.with_defaults()
    decay = _add_weight_decay(settings.weight_decay)
    if config.name == "sgd":
        parts = [decay, optax.trace(settings.momentum) if settings.momentum else optax.identity()]
    elif config.name == "adafactor":
        scale = scale_by_adafactor(
            decay=settings.decay,
            step_offset=settings.step_offset,
            epsilon=settings.epsilon,
            scale_parameter=settings.scale_parameter,
            min_factored_size=settings.min_factored_size,
        )
        parts = [scale, decay]
    else:
        scale_by_adam = _scale_by_tensorflows_adam if config.epsilon_hat else optax.scale_by_adam
        adam = scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
        chains = {
            "adamw": [adam, decay],
            "adam": [decay, adam],
            "lamb": [adam, decay, scale_by_trust_ratio(vectors=config.trust_ratio == "all")],
        }
        if config.name == "muon":
            muon_dtype = jnp.bfloat16 if dtype == "bfloat16" and on_accelerator() else jnp.float32
            parts = [scale_by_muon(settings.momentum, others=adam, layout=layout, dtype=muon_dtype), decay]
        else:
            parts = chains[config.name]
    return optax.chain(*parts, _scale_by_learning_rate(make_schedule(config, steps=steps)))


def _scale_by_tensorflows_adam(beta1: float, beta2: float, epsilon: float) -> optax.GradientTransformation:
    """Its epsilon is the "epsilon hat" of Kingma and Ba (2015), which counts for more in the first steps."""

    def update(grads: Any, state: Any, weights: Any = None) -> tuple[Any, Any]:
        corrected = epsilon / jnp.sqrt(1 - beta2 ** (state.count + 1))
        return optax.scale_by_adam(beta1, beta2, corrected).update(grads, state, weights)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)


def _add_weight_decay(rate: float) -> optax.GradientTransformation:
    def add(update: Param, weight: Param) -> Param:
        if len(weight.sides) <= 1:  # Norms and biases are not decayed.
            return update
        return replace(update, value=update.value + rate * weight.value)

    return optax.stateless(lambda updates, weights: map_params(add, updates, weights))


class RateState(NamedTuple):
    learning_rate: jax.Array


def _scale_by_learning_rate(schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    def update(updates: Any, state: RateState, weights: Any, *, step: jax.Array) -> tuple[Any, RateState]:
        rate = jnp.asarray(schedule(step), jnp.float32)
        return optax.tree.scale(-rate, updates), RateState(rate)

    return optax.GradientTransformationExtraArgs(lambda _: RateState(jnp.zeros((), jnp.float32)), update)
