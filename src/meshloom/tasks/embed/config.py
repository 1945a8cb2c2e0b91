"""The settings of `embed`."""

from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from meshloom.errors import InputError, require
from meshloom.models.embedding import usual_pooling
from meshloom.pretrained.folder import PretrainedModel
from meshloom.pretrained.sentence.config import SentenceConfig
from meshloom.pretrained.sentence.cross_encoder import is_cross_encoder
from meshloom.pretrained.sentence.files import read_modules
from meshloom.pretrained.sentence.folder import SentenceFolder
from meshloom.settings import ADJUSTABLE, DECIDED_ONCE, FREE, NOT_EXPORTED, words
from meshloom.tasks.search.config import SearchConfig

_COSINE_SCALE = 20.0


@dataclass(frozen=True, kw_only=True)
class EmbedConfig(SentenceConfig, SearchConfig):
    loss: Annotated[Literal["auto", "in_batch", "cosent"], DECIDED_ONCE] = "auto"
    scale: Annotated[float | None, ADJUSTABLE] = None
    """Of the similarities in the loss: 1 over the temperature."""
    matryoshka: tuple[int, ...] = words(())
    """Shorter starts of a vector that get the loss too (Kusupati et al., 2022)."""
    prompt_name: Annotated[str | None, FREE, NOT_EXPORTED] = None
    """Which of the model's prompts `predict` uses."""

    def __post_init__(self) -> None:
        SentenceConfig.__post_init__(self)
        SearchConfig.__post_init__(self)
        require(self.scale is None or self.scale > 0, f"task.scale is {self.scale}. It must be above 0.")
        require(min(self.matryoshka, default=1) > 0, "task.matryoshka must list widths, as in 256,128,64.")

    @property
    def is_cosine(self) -> bool:
        """Between vectors of length 1, the euclidean distance ranks as the cosine does."""
        return self.similarity != "dot"

    @property
    def chosen_scale(self) -> float:
        return self.scale or (_COSINE_SCALE if self.is_cosine or self.normalize else 1.0)

    def shorter_widths(self, width: int) -> list[int]:
        return sorted({each for each in self.matryoshka if each < width}, reverse=True)

    def require_trainable(self, *, embed: int) -> None:
        """A model that only gives vectors may have any similarity."""
        require(
            self.similarity in ("cosine", "dot") or (self.similarity == "euclidean" and self.normalize),
            f"The model's similarity_fn_name is {self.similarity}, which is not supported. "
            "Choose another with --set task.similarity=cosine.",
        )
        require(
            self.is_cosine or not self.matryoshka,
            "Matryoshka compares cosines, and not dot products. Add --set task.similarity=cosine.",
        )
        require(
            max(self.matryoshka, default=0) <= self.width(embed),
            f"task.matryoshka has {max(self.matryoshka, default=0)}, but a vector has only "
            f"{self.width(embed)} numbers. Lower it.",
        )


def settings_of(pretrained: PretrainedModel) -> dict[str, Any]:
    """With which its vectors are those that sentence-transformers gives."""
    model = pretrained.model
    chosen: dict[str, Any] = {"task.pooling": usual_pooling(model)}
    if pretrained.sentence_folder is None:
        return chosen
    if read_modules(pretrained.sentence_folder) and not has_pooling(pretrained):  # They are a reranker's.
        require(is_cross_encoder(pretrained), f"{pretrained.name} has no Pooling module. Use another model.")
        return chosen
    folder = SentenceFolder(pretrained.sentence_folder)
    if folder.modules:
        config = folder.config(max_length=model.max_length)
        chosen = {f"task.{name}": value for name, value in asdict(config).items()}
    return chosen | {"data.length": folder.length(None, max_length=model.max_length)}


def has_pooling(pretrained: PretrainedModel) -> bool:
    folder = pretrained.sentence_folder
    return folder is not None and any(module.kind == "Pooling" for module in read_modules(folder))


def is_embedding_model(pretrained: PretrainedModel) -> bool:
    """Whether it says so itself, in a way that we support."""
    try:
        return has_pooling(pretrained) and bool(settings_of(pretrained))
    except InputError:
        return False
