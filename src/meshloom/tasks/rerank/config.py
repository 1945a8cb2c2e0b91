"""The settings of `rerank`."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from meshloom.errors import require
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.sentence.cross_encoder import Activation, read_cross_encoder
from meshloom.settings import NOT_EXPORTED
from meshloom.tasks.search.config import SearchConfig


@dataclass(frozen=True, kw_only=True)
class RerankConfig(SearchConfig):
    loss: Literal["binary", "listwise"] = "binary"
    activation: Annotated[Activation, NOT_EXPORTED] = "sigmoid"
    """What makes a score of a logit. An export has it where a CrossEncoder does."""
    max_label: float | None = None
    """The binary loss divides labels by this. Unless set, it is the largest in the data, or 1."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require((self.max_label or 1) > 0, f"task.max_label is {self.max_label}. It must be above 0.")


def settings_of(pretrained: PretrainedModel) -> dict[str, Any]:
    """With which its scores are those of a CrossEncoder."""
    activation, length = read_cross_encoder(pretrained)
    return {"task.activation": activation, "data.length": length}
