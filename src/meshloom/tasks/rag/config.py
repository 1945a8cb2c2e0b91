"""The settings of the rag recipe."""

from dataclasses import dataclass
from typing import Annotated, Literal

from meshloom.errors import require
from meshloom.retrieve.retriever import SearchKind
from meshloom.settings import DECIDED_ONCE, FREE, NOT_EXPORTED
from meshloom.tasks.lm.causal import CausalConfig

MAX_CANDIDATES = 1024


@dataclass(frozen=True, kw_only=True)
class RagConfig(CausalConfig):
    index: Annotated[str | None, FREE] = None
    retrieval: Annotated[Literal["live", "cached", "random"] | None, FREE] = "live"
    retrieved: Annotated[str | None, FREE, NOT_EXPORTED] = None
    """The HDF5 file of the training questions, if it is not to be in the cache."""
    encoder: Annotated[str | None, FREE] = None
    """Where the index's question encoder is, if it has moved."""
    search: Annotated[SearchKind, DECIDED_ONCE] = "auto"
    probes: int = 32
    reranker: Annotated[str | None, FREE] = None
    """A cross-encoder. It is judged by its weights, as the index is by its content."""
    rerank_depth: int = 30
    k: int = 3
    candidates: int = 10
    temperature: float = 0.0
    question_marker: str | None = "question:"
    context_marker: str | None = "context:"
    answer_marker: str | None = "answer:"
    answer_room: int | None = None
    """A quarter of the length, unless set."""
    answers: Literal["all", "first"] = "all"
    rouge: Annotated[bool, FREE] = True

    def __post_init__(self) -> None:
        for name in ("k", "candidates", "probes", "answer_room", "rerank_depth"):
            value = getattr(self, name)
            require(value is None or value > 0, f"task.{name} is {value}. It must be 1 or more.")
        require(self.temperature >= 0, f"task.temperature is {self.temperature}. It must be 0 or more.")
        for name in ("candidates", "rerank_depth"):
            value = getattr(self, name)
            require(
                value <= MAX_CANDIDATES, f"task.{name} is {value}. It must be at most {MAX_CANDIDATES:,}."
            )
        require(
            not self.reranker or self.candidates <= self.rerank_depth,
            f"task.candidates is {self.candidates}, but only {self.rerank_depth} passages are reranked. "
            "Lower it, or raise task.rerank_depth.",
        )
        require(
            self.k <= self.candidates,
            f"task.k is {self.k}, but passages are drawn from only the best {self.candidates}. "
            "Lower it, or raise task.candidates.",
        )
