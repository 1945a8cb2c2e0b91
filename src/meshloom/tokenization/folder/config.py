"""What a folder's JSON files say of its tokenizer, combined as `transformers` combines them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from meshloom.errors import InputError, require
from meshloom.storage.hub import read_stated

_REFUSED = {
    "init_inputs": "gives the tokenizer arguments without names",
    "fast_tokenizer_files": "picks a tokenizer.json by the version of `transformers`",
}


@dataclass(frozen=True)
class FolderConfig:
    """That of a lone file says nothing."""

    folder: str | None = None
    keys: Mapping[str, Any] = field(default_factory=dict)
    """Those of tokenizer_config.json, and of special_tokens_map.json where that counts."""
    model: Mapping[str, Any] = field(default_factory=dict)
    """The model's config.json."""

    @classmethod
    def read(cls, folder: str) -> "FolderConfig":
        keys = read_stated(folder, "tokenizer_config.json")
        for key, meaning in _REFUSED.items():
            require(
                not keys.get(key),
                f"{folder}: {key} in tokenizer_config.json {meaning}, which is not supported. Remove it.",
            )
        if "added_tokens_decoder" not in keys:  # Which replaced the older file.
            older = read_stated(folder, "special_tokens_map.json")
            if "additional_special_tokens" in older:  # It adds to the other file's, and replaces none.
                older["more_special_tokens"] = older.pop("additional_special_tokens")
            keys |= older
        return cls(folder, keys, read_stated(folder, "config.json"))

    def file(self, name: str) -> dict[str, Any]:
        """Another of the folder's JSON files, which is empty if it is missing."""
        return read_stated(self.folder, name) if self.folder else {}

    def flag(self, key: str, default: bool) -> bool:
        value = self.keys.get(key)
        self.check(key, isinstance(value, bool | None), "true or false")
        return default if value is None else value

    def side(self, key: str, default: str) -> str:
        value = self.keys.get(key, default)
        self.check(key, value in ("left", "right"), '"left" or "right"')
        return value

    def strings(self, key: str) -> list[str] | None:
        value = self.keys.get(key)
        is_list = isinstance(value, list) and all(isinstance(each, str) for each in value)
        self.check(key, is_list or value is None, "a list of strings")
        return value

    def check(self, key: str, is_valid: object, expected: str) -> None:
        if not is_valid:  # Only then is the value spelt out: Gemma 3 lists 6,000 tokens, and each is checked.
            raise InputError(
                f"{self.folder}: {key} in tokenizer_config.json is {self.keys.get(key)!r:.80}. "
                f"It must be {expected}."
            )

    @property
    def vocab_size(self) -> int | None:
        """How many tokens the model has embeddings for."""
        size = self.model.get("vocab_size")
        return size if isinstance(size, int) else None
