"""What the rest of meshloom knows of a model: its settings, its head, and what follows from them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax

from meshloom.errors import require
from meshloom.mesh.param import Param
from meshloom.nn.attention.sliding import SlidingWindow
from meshloom.nn.attention.spec import Feature
from meshloom.nn.mlp import Activation
from meshloom.nn.module import Init
from meshloom.settings import ADJUSTABLE

HeadKind = Literal["none", "masked-lm", "pretraining", "classify", "tag", "qa", "lm", "seq2seq"]
Model = Any
"""A pytree of Params: one of the classes in heads.py, or an EncoderDecoder."""

SHAPE = ("layers", "embed", "heads", "mlp")


class DenseShape(NamedTuple):
    inputs: int
    outputs: int
    activation: str
    bias: bool


@dataclass(frozen=True)
class Head:
    kind: HeadKind
    labels: tuple[str, ...] = ()
    """For classify and tag. A single one means regression."""
    multi_label: bool = False
    several_outputs: bool = False
    """Whether several labels are the outputs of a regression."""
    mean: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    """With these, an output times its scale, plus its mean, is in the data's units."""
    dense: tuple[DenseShape, ...] = ()
    """For an embedding model, which has no other head: the layers after its pooling."""

    @property
    def is_regression(self) -> bool:
        return self.several_outputs or (len(self.labels) == 1 and not self.multi_label)

    @property
    def num_labels(self) -> int:
        """For qa, the start and the end of an answer."""
        return 2 if self.kind == "qa" else len(self.labels)

    @property
    def is_named(self) -> bool:
        """`transformers` makes up LABEL_0, LABEL_1 and so on for a model whose author gave no names."""
        return self.labels != default_labels(len(self.labels))


def default_labels(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{number}" for number in range(count))


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    architecture: str
    """The `model_type` of `transformers`."""
    layers: int
    embed: int
    heads: int
    mlp: int
    vocab: int | None = None
    """The tokenizer's size, unless set."""
    positions: int = 512
    activation: Activation = "gelu"
    dropout: Annotated[float, ADJUSTABLE] = 0.1
    attention_dropout: Annotated[float, ADJUSTABLE] = 0.0
    head_dropout: Annotated[float | None, ADJUSTABLE] = None
    norm_epsilon: float = 1e-12
    init_std: float = 0.02

    structure: ClassVar[Literal["encoder", "decoder", "encoder-decoder"]]
    sized: ClassVar[tuple[str, ...]] = SHAPE
    """What `--size` sets."""

    def __post_init__(self) -> None:
        self._require_positive(*SHAPE, "vocab", "positions", "norm_epsilon", "init_std")
        for name, value in vars(self).items():
            if name.endswith("dropout") and value is not None:
                require(0 <= value < 1, f"model.{name} is {value}. It must be at least 0, and below 1.")
        require(
            self.head_size,
            f"model.heads is {self.heads}, which does not divide model.embed, {self.embed}. Change either.",
        )
        _ = self.sliding_window  # It checks its settings.

    def _require_positive(self, *names: str) -> None:
        for name in names:
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} is {value}. It must be above 0.")

    @abstractmethod
    def build(self, key: jax.Array, head: Head) -> Model:
        """The model with random weights."""

    def abstract(self, head: Head) -> Model:
        """The weights' shapes, with no memory behind them."""
        return jax.eval_shape(lambda: self.build(jax.random.key(0), head))

    def embeddings(self, init: Init) -> Param:
        assert self.vocab is not None, "the vocabulary's size comes from the tokenizer"
        return init.normal(vocab=self.vocab, embed=self.word_size)

    @property
    def head_size(self) -> int:
        return 0 if self.embed % self.heads else self.embed // self.heads

    @property
    def group_size(self) -> int:
        """How many query heads share one key-value head."""
        return 1

    @property
    def mlp_matrices(self) -> int:
        return 2

    @property
    def experts(self) -> int | None:
        """In each layer. None for a dense model."""
        return None

    @property
    def active_experts(self) -> int:
        """How many of the experts each token goes through."""
        return 1

    @property
    def balance_loss(self) -> float:
        """The coefficient of the loss that evens out the experts' load."""
        return 0.0

    @property
    def router_z_loss(self) -> float:
        """The coefficient of the loss that keeps the router's logits small."""
        return 0.0

    @property
    def normalizes_top_k(self) -> bool:
        """Whether a token's chosen experts have shares that add up to 1."""
        return True

    @property
    def model_type(self) -> str:
        """The family as which it is stored."""
        return self.architecture

    @property
    def word_size(self) -> int:
        """The width of the embeddings."""
        return self.embed

    @property
    def classifier_dropout(self) -> float:
        return self.dropout if self.head_dropout is None else self.head_dropout

    @property
    def sliding_window(self) -> SlidingWindow | None:
        return None

    @property
    def max_length(self) -> int:
        return self.positions

    @property
    def uses_token_types(self) -> bool:
        """Whether the two texts of a pair are told apart by their type ids."""
        return False

    def attention_features(self, *, training: bool) -> set[Feature]:
        """What its layers' specs will ask of a kernel."""
        features: set[Feature] = set()
        if self.group_size > 1:
            features.add("grouped_query")
        if self.sliding_window:
            features.add("window")
        if training and self.attention_dropout:
            features.add("dropout")
        return features

    def flops_per_text(self, *, length: float) -> float:
        """The blocks' matrix products in a forward pass of the whole model on one text."""
        return length * self.flops_per_token(length=length)

    def flops_per_token(self, *, length: float) -> float:
        """One stack's matrix products in a forward pass, as usually counted: no mask but a window."""
        inner = self.heads * self.head_size
        projections = 2 * self.embed * (inner + inner // self.group_size)
        feed_forward = self.mlp_matrices * self.embed * self.mlp
        if self.experts:
            feed_forward = self.active_experts * feed_forward + self.embed * self.experts
        keys = self.layers * length
        if window := self.sliding_window:
            # Counted to both sides, as the causal mask is not.
            keys -= sum(map(window.applies, range(self.layers))) * max(length - 2 * window.size, 0)
        return 2 * (self.layers * (projections + feed_forward) + 2 * inner * keys)
