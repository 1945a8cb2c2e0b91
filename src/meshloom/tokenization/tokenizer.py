"""A tokenizer, with the ids of its special tokens: loading it, using it and saving it."""

import functools
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

from meshloom.errors import InputError, require
from meshloom.storage.checksums import fingerprint
from meshloom.storage.files import write_atomically
from meshloom.tokenization.special_tokens import SPELLINGS, STOP_IDS_KEY, SpecialTokens, usual_tokens

_NEUTRAL: dict[str, dict[str, Any]] = {
    "Prepend": {"prepend": ""},
    "Metaspace": {"prepend_scheme": "never"},
    "Strip": {"start": 0},
}
_SENTINELS = tuple(f"<extra_id_{number}>" for number in range(100))


class Tokenizer:
    def __init__(
        self, backend: tokenizers.Tokenizer, *, name: str, stated: SpecialTokens | None = None
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # A "[SEP]" in someone's text is text.
        self.backend = backend
        self.name = name
        self.ids: dict[str, int] = backend.get_vocab()
        self.size = max(self.ids.values(), default=0) + 1
        self.dtype = np.dtype("<u2" if self.size <= 1 << 16 else "<u4")
        self.stated = stated or SpecialTokens()
        self.specials = usual_tokens(self.ids) | self.stated.tokens

    def special(self, role: str) -> int:
        if role not in self.specials:
            family = "a language model" if role in ("bos", "eos") else "BERT"
            raise InputError(
                f"{self.name}: this tokenizer has no {SPELLINGS[role][0]} token. Use one made for {family}, "
                f"or name its own as {role}_token in tokenizer_config.json."
            )
        return self.ids[self.specials[role]]

    def find(self, role: str) -> int | None:
        return self.special(role) if role in self.specials else None

    @property
    def end(self) -> int:
        """The token that ends an encoder-decoder's texts. BERT's vocabulary has only [SEP] for that."""
        return self.special("sep" if "sep" in self.specials and "eos" not in self.specials else "eos")

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens after which a generated text ends."""
        return self.stated.stop_ids or self._eos_ids

    def stopping_at_eos(self) -> "Tokenizer":
        """For a model that is being trained to end its texts with that token."""
        stop_ids = tuple(dict.fromkeys((*self.stop_ids, *self._eos_ids)))
        if stop_ids == self.stop_ids:
            return self
        return Tokenizer(self.backend, name=self.name, stated=replace(self.stated, stop_ids=stop_ids))

    @property
    def _eos_ids(self) -> tuple[int, ...]:
        return (self.special("eos"),) if "eos" in self.specials else ()

    @property
    def adds_bos(self) -> bool:
        """Whether it puts its start token before a text, when it is asked for special tokens."""
        encoded = self.backend.encode("a")
        return encoded.special_tokens_mask[:1] == [1] and encoded.ids[0] == self.find("bos")

    @property
    def sentinels(self) -> list[int]:
        """The ids that stand for dropped spans, first to last."""
        return [self.ids[token] for token in _SENTINELS if token in self.ids]

    def with_sentinels(self) -> "Tokenizer":
        """As in T5, they are added at the end of the vocabulary, the first of them last."""
        if self.sentinels:
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(list(reversed(_SENTINELS)))
        return Tokenizer(backend, name=self.name, stated=self.stated)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = [each.ids for each in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]
        return list(map(self._split_special_tokens, encoded)) if self._special_token_pieces else encoded

    def _split_special_tokens(self, ids: list[int]) -> list[int]:
        if self._special_token_pieces.keys().isdisjoint(ids):
            return ids
        return [part for id_ in ids for part in self._special_token_pieces.get(id_, [id_])]

    @functools.cached_property
    def _special_token_pieces(self) -> dict[int, list[int]]:
        """For each special token, its text in ordinary pieces.

        A unigram model has `</s>` among its pieces, and so would find that token in someone's text.
        """
        model = self.backend.model
        if not isinstance(model, tokenizers.models.Unigram):
            return {}
        replacements = {}
        for role, token in self.specials.items():
            if role != "unk":
                pieces = [*model.tokenize(token[0]), *model.tokenize(token[1:])]
                replacements[self.ids[token]] = [id_ for id_, _ in itertools.groupby(p.id for p in pieces)]
        return replacements

    def encode_with_sentinels(self, text: str) -> list[int]:
        """For a prompt that asks T5 to fill in spans."""
        parts = re.split(r"\s*(<extra_id_[1-9]?\d>)\s*", text) if self.sentinels else [text]
        ids = []
        for index, part in enumerate(parts):
            is_sentinel = index % 2 == 1 and part in self.ids
            ids += [self.ids[part]] if is_sentinel else self.encode([part])[0]
        return ids

    def decode(self, ids: Sequence[int], *, sentinels: bool = False) -> str:
        """Without the special tokens, except the `sentinels` if they are wanted."""
        if not sentinels:
            return self.backend.decode(list(ids))
        groups = itertools.groupby(ids, self.sentinels.__contains__)
        parts = (
            " ".join(map(self.spell, run)) if is_sentinel else self.decode(list(run))
            for is_sentinel, run in groups
        )
        return " ".join(filter(None, parts))

    def spell(self, id_: int) -> str:
        """The token of an id, as the vocabulary has it."""
        return self.backend.id_to_token(int(id_)) or f"<{id_}>"

    @functools.cached_property
    def continuation(self) -> "Tokenizer":
        """For text that goes on from other text, and so without the space that SentencePiece puts first."""
        steps = {step: self._tokenizer_json[step] for step in ("normalizer", "pre_tokenizer", "decoder")}
        changed = _without_prefix_space(steps)
        if changed == steps:
            return self
        backend = tokenizers.Tokenizer.from_str(json.dumps(self._tokenizer_json | changed))
        return Tokenizer(backend, name=self.name, stated=self.stated)

    def with_prefix_space(self) -> "Tokenizer":
        """One that reads a lone word as it would inside a sentence, which for bytes is after a space."""
        if not isinstance(self.backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.pre_tokenizer.add_prefix_space = True
        return Tokenizer(backend, name=self.name, stated=self.stated)

    @functools.cached_property
    def ordinary(self) -> NDArray[np.int64]:
        """The ids of all tokens but the special ones."""
        special = [id_ for id_, token in self.backend.get_added_tokens_decoder().items() if token.special]
        return np.setdiff1d(list(self.ids.values()), [*special, *map(self.special, self.specials)])

    @functools.cached_property
    def continues_word(self) -> NDArray[np.bool_]:
        """For each id, whether its token carries on the word before it."""
        prefix = self._tokenizer_json["model"].get("continuing_subword_prefix")
        require(
            prefix, f"{self.name}: whole-word masking needs a WordPiece tokenizer. Use one, or turn it off."
        )
        table = np.zeros(self.size, bool)
        table[[id_ for token, id_ in self.ids.items() if token.startswith(prefix)]] = True
        return table

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what decides a text's ids, leaving out how a library version serialises that."""
        model = self._tokenizer_json["model"]
        steps = [self._tokenizer_json[step] for step in ("normalizer", "pre_tokenizer")]
        return fingerprint(self.ids, model.get("merges"), steps)

    @functools.cached_property
    def _tokenizer_json(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    def save(
        self, folder: Path, *, max_length: int | None = None, pad: int | None = None, types: bool = True
    ) -> None:
        """Write the files from which `transformers.AutoTokenizer` makes the same tokenizer.

        `types` says whether its model is to be given token types.
        """
        config: dict[str, Any] = {f"{role}_token": token for role, token in self.specials.items()}
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        normalizer = self._tokenizer_json["normalizer"] or {}
        is_wordpiece = self._tokenizer_json["model"]["type"] == "WordPiece"
        if is_wordpiece and normalizer.get("type") == "BertNormalizer":
            config |= {
                "tokenizer_class": "BertTokenizer",
                "do_lower_case": normalizer["lowercase"],
                "strip_accents": normalizer["strip_accents"],
                "tokenize_chinese_chars": normalizer["handle_chinese_chars"],
            }
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        if not types:
            config["model_input_names"].remove("token_type_ids")
        if self.stop_ids != self._eos_ids:
            config[STOP_IDS_KEY] = self.stop_ids
        config["add_prefix_space"] = bool(
            (self._tokenizer_json["pre_tokenizer"] or {}).get("add_prefix_space")
        )
        if pad is not None:
            config["pad_token"] = self.spell(pad)
        if max_length:
            config["model_max_length"] = max_length
        write_atomically(folder / "tokenizer_config.json", json.dumps(config, indent=2) + "\n")
        write_atomically(folder / "tokenizer.json", self.backend.to_str())


def _without_prefix_space(part: Any) -> Any:
    """Some of a tokenizer.json, in which each step that adds that space, or strips it again, does nothing."""
    if isinstance(part, list):
        return [_without_prefix_space(each) for each in part]
    if not isinstance(part, dict):
        return part
    part = {key: _without_prefix_space(value) for key, value in part.items()}
    neutral = _NEUTRAL.get(part.get("type", ""), {})
    return part | {key: value for key, value in neutral.items() if key in part}
