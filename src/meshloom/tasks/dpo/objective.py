"""DPO (Rafailov et al., 2023) and its relatives: losses on how much likelier each answer has become."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from meshloom.errors import require
from meshloom.models.config import Head
from meshloom.models.decoder import CausalLM
from meshloom.nn.context import Context
from meshloom.settings import ADJUSTABLE, DECIDED_ONCE, FREE
from meshloom.tasks.chat.templating import TemplateConfig
from meshloom.tasks.dpo.pairs import PairBatch
from meshloom.tasks.lm.causal import label_log_probs
from meshloom.tasks.shared.losses import counts, masked_sum
from meshloom.tasks.task import Objective
from meshloom.training.evaluation import Outputs
from meshloom.training.metrics import Count, Loss, Mean, Metric, Metrics


@dataclass(frozen=True, kw_only=True)
class DpoConfig(TemplateConfig):
    beta: Annotated[float, ADJUSTABLE] = 0.1
    loss: Annotated[Literal["sigmoid", "ipo", "sigmoid_norm"], ADJUSTABLE] = "sigmoid"
    """Named as in TRL. The last two take each answer's mean over its tokens."""
    reference: Annotated[str | None, FREE] = None
    """A model, in place of the one that the run starts as. It is judged by its checksum."""
    plain_text: Annotated[Literal["auto"] | bool, DECIDED_ONCE] = "auto"
    """Whether texts are joined as they are. With "auto", they are if the model has no chat template."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.beta > 0, f"task.beta is {self.beta}. It must be above 0, as in 0.1.")


class _Answers(NamedTuple):
    """The last dimension is the chosen and the rejected."""

    log_probs: Float[Array, "batch pairs 2"]
    lengths: Float[Array, "batch pairs 2"]

    @property
    def is_pair(self) -> jax.Array:
        return self.lengths[..., 0] > 0


class DpoObjective(Objective[DpoConfig]):
    @property
    def head(self) -> Head:
        return Head("lm")

    def __call__(self, model: CausalLM, batch: PairBatch, ctx: Context) -> tuple[Metrics, None]:
        answers = _answers(model, batch, ctx)
        log_ratios = answers.log_probs - batch.reference.reshape(answers.log_probs.shape)
        rewards = self.config.beta * log_ratios
        margins = rewards[..., 0] - rewards[..., 1]

        def mean(values: jax.Array) -> Mean:
            return Mean(*masked_sum(values, answers.is_pair))

        metrics: dict[str, Metric] = {
            "predictions": Count(batch.mask.sum()),
            "loss": Loss(*masked_sum(self._losses(log_ratios, answers.lengths), answers.is_pair)),
            "reward_accuracy": mean(margins > 0),
            "reward_margin": mean(margins),
            "chosen_reward": mean(rewards[..., 0]),
            "rejected_reward": mean(rewards[..., 1]),
        }
        return counts(batch.tokens) | metrics, None

    def _losses(self, log_ratios: jax.Array, lengths: jax.Array) -> jax.Array:
        beta = self.config.beta
        if self.config.loss != "sigmoid":
            log_ratios /= jnp.maximum(lengths, 1)
        differences = log_ratios[..., 0] - log_ratios[..., 1]
        if self.config.loss == "ipo":  # Azar et al. (2023).
            return jnp.square(differences - 1 / (2 * beta))
        return -jax.nn.log_sigmoid(beta * differences)


def reference_forward(model: CausalLM, batch: PairBatch, ctx: Context) -> tuple[Metrics, Outputs]:
    """For an evaluation that gives each pair's two log-probabilities."""
    answers = _answers(model, batch, ctx)
    return {}, Outputs(answers.log_probs, batch.pair_numbers, answers.is_pair)


def _answers(model: CausalLM, batch: PairBatch, ctx: Context) -> _Answers:
    rows, count = batch.reference.shape

    def sums(per_label: jax.Array) -> jax.Array:
        in_rows = jax.vmap(lambda x, numbers: jax.ops.segment_sum(x, numbers, count))
        return in_rows(per_label, batch.answer_numbers).reshape(rows, -1, 2)

    return _Answers(sums(label_log_probs(model, batch, ctx)), sums(batch.mask.astype(jnp.float32)))
