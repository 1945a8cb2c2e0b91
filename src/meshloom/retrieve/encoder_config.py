"""How an index uses an encoder: so that inner products rank as the model's own similarity does."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

from meshloom.errors import require
from meshloom.models.config import ModelConfig
from meshloom.models.embedding import usual_pooling
from meshloom.pretrained.sentence import config as sentence
from meshloom.pretrained.sentence.config import SentenceConfig
from meshloom.pretrained.sentence.files import MODEL_CONFIG
from meshloom.pretrained.sentence.folder import SentenceFolder

Pooling = Literal["mean", "cls", "max", "lasttoken"]
"""Those that `--pooling` offers."""
Role = Literal["question", "passage"]

_ROLES: Mapping[Role, sentence.Role] = {"question": "query", "passage": "document"}


@dataclass(frozen=True, kw_only=True)
class EncoderConfig:
    pooling: str
    """One, or several with commas between."""
    normalize: bool
    prefix: str
    length: int
    lowercase: bool
    dimensions: int | None = None
    """How many of a vector's first numbers are kept, before it is normalised."""
    include_prompt: Literal[False] | None = None
    dense: str | None = None

    def stored(self) -> dict[str, Any]:
        """Without what is unset, so that a new field leaves the fingerprints of older indexes alone."""
        return {key: value for key, value in asdict(self).items() if value is not None}

    @property
    def sentence_config(self) -> SentenceConfig:
        modes: Any = tuple(self.pooling.split(","))
        return SentenceConfig(
            pooling=modes,
            include_prompt=self.include_prompt is None,
            dense=tuple(self.dense.split(",")) if self.dense else (),
            lowercase=self.lowercase,
        )


def read_encoder_config(
    name: str, role: Role, overrides: Mapping[str, Any], *, model: ModelConfig
) -> EncoderConfig:
    """`overrides` wins over the model's files. With all that an index stores, those are not read."""
    if {"pooling", "normalize", "prefix", "length", "lowercase"} <= set(overrides):
        return EncoderConfig(**overrides)
    folder = SentenceFolder(name)
    chosen = {
        "length": folder.length(_ROLES[role], max_length=model.max_length),
        "lowercase": folder.lowercase,
        "dimensions": folder.dimensions,
        "dense": ",".join(folder.dense) or None,
        **overrides,
    }
    if "prefix" not in chosen:
        chosen["prefix"] = folder.prompt(_ROLES[role])
    if "pooling" not in chosen:
        chosen["pooling"] = ",".join(folder.pooling if folder.modules else usual_pooling(model))
        if chosen["prefix"] and not folder.include_prompt:
            chosen["include_prompt"] = False
    if "normalize" not in chosen:
        chosen["normalize"] = bool(folder.modules) and _normalizes(folder)
    return EncoderConfig(**chosen)


def _normalizes(folder: SentenceFolder) -> bool:
    """Whether vectors need a length of 1 for their inner products to rank as the model's similarity does."""
    has_module = folder.normalize
    similarity = folder.similarity
    is_cut = bool(folder.dimensions)  # After the module, and so to a length of less than 1.
    if similarity == "cosine":
        return True
    if similarity == "dot" and not has_module:
        return False
    require(
        similarity in ("dot", "euclidean") and has_module and not is_cut,
        f"{folder.name}/{MODEL_CONFIG}: similarity_fn_name is {similarity!r}{' with truncate_dim' * is_cut}, "
        "which an index's inner products cannot follow. Choose cosine with --normalize yes, or dot with no.",
    )
    return True
