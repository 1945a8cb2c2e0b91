"""The `data.` settings."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal

from meshloom.errors import require
from meshloom.readers.config import ReaderConfig
from meshloom.settings import EXPORTED, FREE, words


@dataclass(frozen=True, kw_only=True)
class DataConfig(ReaderConfig):
    paths: Annotated[tuple[str, ...], FREE] = ()
    target_paths: Annotated[tuple[str, ...], FREE] = ()
    length: Annotated[int, EXPORTED] = 128
    target_length: Annotated[int | None, EXPORTED] = None
    """The same as `length`, unless set."""
    tokenizer: Annotated[str | None, FREE] = None
    vocab_size: int = 30_522
    lowercase: bool | None = None
    parse_control_tokens: bool | None = None
    max_examples: int | None = None
    unlabelled: Annotated[Literal["error", "skip"], FREE] = "error"
    skip_labels: Annotated[tuple[str, ...], FREE] = words(())
    wrong_offsets: Annotated[Literal["error", "skip", "nearest"], FREE] = "error"

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.length >= 8, f"data.length (--length) is {self.length}. It must be 8 or more.")
        require(
            self.target_length is None or self.target_length >= 2,
            f"data.target_length (--target-length) is {self.target_length}. It must be 2 or more.",
        )
        limit = self.max_examples
        require(limit is None or limit > 0, f"data.max_examples is {limit}. It must be 1 or more.")
        require(
            100 <= self.vocab_size <= 1 << 22,
            f"data.vocab_size is {self.vocab_size}. It must be from 100 to {1 << 22:,}.",
        )

    @property
    def reader(self) -> ReaderConfig:
        return ReaderConfig(**{field.name: getattr(self, field.name) for field in fields(ReaderConfig)})
