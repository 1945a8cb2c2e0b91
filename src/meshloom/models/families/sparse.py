"""The settings of a mixture of experts, and their keys in config.json."""

from dataclasses import dataclass
from typing import Annotated

from meshloom.errors import require
from meshloom.models.config import ModelConfig
from meshloom.models.family import Json
from meshloom.settings import ADJUSTABLE

_DEFAULT_COEFFICIENT = 0.001  # In `transformers`.


@dataclass(frozen=True, kw_only=True)
class SparseConfig(ModelConfig):
    """For a family whose feed-forwards can be experts, each as wide as `mlp`."""

    experts: int | None = None
    active_experts: int = 2
    balance_loss: Annotated[float, ADJUSTABLE] = 0.01
    """As in the Switch Transformer (Fedus et al., 2022)."""
    router_z_loss: Annotated[float, ADJUSTABLE] = 0.0

    def __post_init__(self) -> None:
        self._require_positive("experts", "active_experts")
        super().__post_init__()
        require(
            self.experts is None or self.active_experts <= self.experts,
            f"model.active_experts is {self.active_experts}, and model.experts only {self.experts}. "
            "Change either.",
        )
        for name in ("balance_loss", "router_z_loss"):
            require(
                getattr(self, name) >= 0, f"model.{name} is {getattr(self, name)}. It must be at least 0."
            )
        for name in ("active_experts", "balance_loss", "router_z_loss"):
            require(
                self.experts or getattr(self, name) == getattr(SparseConfig, name),
                f"model.{name} would do nothing. Set model.experts too, or leave it out.",
            )

    def _require_experts(self, *, dense: str) -> None:
        require(
            self.experts,
            f"A {self.architecture} needs model.experts. For a model without, use the architecture {dense}.",
        )


def read_experts(stated: Json) -> Json:
    """`transformers` takes either name for the count, and adds the balance loss only if asked to."""
    counts = [stated[key] for key in ("num_experts", "num_local_experts") if key in stated]
    require(
        all(count == counts[0] for count in counts),
        "num_experts and num_local_experts differ. Remove the wrong one.",
    )
    coefficient = stated.get("router_aux_loss_coef", _DEFAULT_COEFFICIENT)
    balance = {"balance_loss": coefficient if stated.get("output_router_logits") else 0.0}
    return balance | ({"experts": counts[0]} if counts else {})


def write_balance(config: ModelConfig) -> Json:
    """`output_router_logits` is never turned on, as `transformers` cannot generate with it."""
    return {"router_aux_loss_coef": config.balance_loss} if config.balance_loss else {}
