"""A family: its sizes, and how `transformers` stores its config and its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from meshloom.models.config import HeadKind, ModelConfig

Json = Mapping[str, Any]

_CLASS_SUFFIXES: Mapping[HeadKind, str] = {
    "none": "Model",
    "masked-lm": "ForMaskedLM",
    "pretraining": "ForPreTraining",
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "lm": "ForCausalLM",
    "seq2seq": "ForConditionalGeneration",
}


def class_names(title: str, *kinds: HeadKind) -> dict[HeadKind, str]:
    return {kind: title + _CLASS_SUFFIXES[kind] for kind in kinds}


@dataclass(frozen=True, kw_only=True)
class WeightNames:
    """From the paths of our layers and tables to the names of their tensors.

    The first `{}` is a layer's number, and a second is an expert's.
    """

    prefix: str
    """The start of the body's names, in a model that has a head."""
    body: Mapping[str, str]
    """Layers that have one name lie side by side in one tensor, as in GPT-2's `c_attn`."""
    heads: Mapping[HeadKind, Mapping[str, str]]
    tied: Mapping[str, str] = field(default_factory=dict)
    """Second names under which some files repeat a tensor."""
    buffers: tuple[str, ...] = ()
    """The ends of the names of tensors that some files hold, and that are no weights."""
    zeros: tuple[str, ...] = ()
    """Tensors that files hold and our model lacks, which is the same model only if they are all zeros."""
    absent: tuple[str, ...] = ()
    """Names that `body` gives to a weight that its layer does not use, and files do not hold."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Other starts that names have in some files."""
    renamed_parts: Mapping[str, str] = field(default_factory=dict)
    """Likewise, within names."""
    stacked: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The ends of names under which some files stack a layer's experts, and the matrices in each."""
    transposed: tuple[str, ...] = ()
    """Paths of matrices that belong to no linear layer of ours, and are stored as if they did."""
    roots: tuple[str, ...] = ("body.", "encoder.")
    """The start of the body's paths in our models."""
    inputs_first: bool = False
    """Whether the blocks' matrices are inputs by outputs, and not outputs by inputs as in torch.nn.Linear."""

    def prefixed(self, name: str) -> str:
        return f"{self.prefix}.{name}" if self.prefix else name

    def tied_in(self, kind: HeadKind) -> dict[str, str]:
        """Those that a model with this head has."""
        has_logits = kind in ("lm", "seq2seq", "masked-lm", "pretraining")
        in_body = self.prefixed("")
        return {second: x for second, x in self.tied.items() if has_logits or second.startswith(in_body)}


def _nothing(_: Any) -> Json:
    return {}


@dataclass(frozen=True, kw_only=True)
class Family:
    defaults: ModelConfig
    """What `transformers` takes for a key that a config.json lacks.

    The shape is never lacking. It is that of a model from scratch for which no size is named.
    """
    sizes: Mapping[str, ModelConfig]
    classes: Mapping[HeadKind, str]
    """The heads that it can have, each with its class in `transformers`."""
    config_keys: Mapping[str, str]
    """Our settings, and what config.json calls them."""
    fixed: Json = field(default_factory=dict)
    """Keys that would make it another model, with the only value that is supported. None is not written."""
    read_config: Callable[[Json], Json] = _nothing
    """The settings that take more than a key to read."""
    write_config: Callable[[Any], Json] = _nothing
    """The keys that take more than a setting to write."""
    weight_names: Callable[[Any], WeightNames]
    """Given its config."""
    multimodal_type: str | None = None
    """A `model_type` whose `text_config` is one of this family. Only that part of it is loaded."""
    released_vocabs: Mapping[int, int] = field(default_factory=dict)
    """For a tokenizer's size, the larger vocabulary that the released models have."""
    keeps_whitespace: bool = False
    """Whether it is pretrained on text with its own spaces and line breaks."""
    overflows_float16: bool = False

    @property
    def name(self) -> str:
        return self.defaults.architecture

    @property
    def short_name(self) -> str:
        """Before the name of a size, as in gemma3-1b."""
        return self.multimodal_type or self.name
