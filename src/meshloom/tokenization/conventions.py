"""How a tokenizer is used, beyond what its tokenizer.json can say. They are kept in tokenizer_config.json."""

from dataclasses import dataclass
from typing import Any

from meshloom.tokenization.folder.config import FolderConfig

_PARSE_KEY = "meshloom_parse_control_tokens"
_NO_LIMIT = 1e20  # `transformers` writes 1e30 where a model has none.
_FORCE_CLEAN_UP = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


@dataclass(frozen=True, kw_only=True)
class Conventions:
    truncation_side: str = "right"
    padding_side: str = "right"
    """Only an export needs it: here padding never changes a result."""
    max_length: int | None = None
    token_types: bool = True
    """Whether the second text of a pair gets the type that the template gives it."""
    clean_up_spaces: bool = False
    split_special_tokens: bool = False
    """Whether even the special tokens that are no control tokens are ordinary text."""
    parse_control_tokens: bool = False
    is_earlier: bool = False
    """Of a run or a store from before format 3. There every special token is text, and a long text is
    encoded in parts as if each began a text."""

    @classmethod
    def read(
        cls, config: FolderConfig, *, padding_side: str, truncation_side: str, is_bpe: bool
    ) -> "Conventions":
        """The sides are those that hold where the files name none."""
        length_key = "model_max_length" if "model_max_length" in config.keys else "max_len"
        length = config.keys.get(length_key)
        config.check(length_key, length is None or isinstance(length, int | float), "a number")
        input_names = config.strings("model_input_names")
        clean_up = config.flag("clean_up_tokenization_spaces", False)
        return cls(
            truncation_side=config.side("truncation_side", truncation_side),
            padding_side=config.side("padding_side", padding_side),
            max_length=int(length) if length and 0 < length < _NO_LIMIT else None,
            token_types=input_names is None or "token_type_ids" in input_names,
            clean_up_spaces=clean_up and (not is_bpe or config.flag(_FORCE_CLEAN_UP, False)),
            split_special_tokens=config.flag("split_special_tokens", False),
            parse_control_tokens=config.flag(_PARSE_KEY, False),
        )

    def to_json(self, *, is_bpe: bool) -> dict[str, Any]:
        types = ["token_type_ids"] if self.token_types else []
        keys: dict[str, Any] = {
            "model_input_names": ["input_ids", *types, "attention_mask"],
            "truncation_side": self.truncation_side,
            "padding_side": self.padding_side,
            "clean_up_tokenization_spaces": self.clean_up_spaces,
            "split_special_tokens": self.split_special_tokens and not self.parse_control_tokens,
        }
        if self.max_length:
            keys["model_max_length"] = self.max_length
        if self.clean_up_spaces and is_bpe:
            keys[_FORCE_CLEAN_UP] = True
        if self.parse_control_tokens:
            keys[_PARSE_KEY] = True
        return keys


def cleaned_up(text: str) -> str:
    """Without the spaces before punctuation and English contractions."""
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text
