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
from meshloom.tokenization.conventions import Conventions, cleaned_up
from meshloom.tokenization.folder import classes
from meshloom.tokenization.folder.class_steps import step_types
from meshloom.tokenization.special_tokens import (
    CONTROL_KEY,
    SPELLINGS,
    STOP_IDS_KEY,
    SpecialTokens,
    special_tokens_of,
    usual_tokens,
)
from meshloom.tokenization.tensor2tensor import Subwords
from meshloom.tokenization.text_counts import TextCounts

_NEUTRAL: dict[str, dict[str, Any]] = {
    "Prepend": {"prepend": ""},
    "Metaspace": {"prepend_scheme": "never"},
    "Strip": {"start": 0},
}
_ANCHOR = "a"


def sentinel_tokens(count: int = 100) -> list[str]:
    return [f"<extra_id_{number}>" for number in range(count)]


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        *,
        name: str,
        stated: SpecialTokens | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # A "[SEP]" in someone's text is text.
        self.backend = backend
        self._subwords = Subwords.of(backend)
        self.name = name
        self.ids: dict[str, int] = backend.get_vocab()
        self.size = max(self.ids.values(), default=0) + 1
        self.dtype = np.dtype("<u2" if self.size <= 1 << 16 else "<u4")
        self.stated = stated or SpecialTokens()
        self.conventions = conventions or Conventions()
        roles = {**usual_tokens(self.ids), **self.stated.tokens}
        self.specials = {role: token for role, token in roles.items() if token is not None}
        self._control_tokens = [
            each for each in special_tokens_of(backend) if each not in self.stated.markers
        ]
        self._read_as_text = [] if self.conventions.parse_control_tokens else self._control_tokens
        self.text_counts = TextCounts(
            self._read_as_text,
            unknown_id=self.find("unk"),
            unknown_parts=self._unknown_parts,
        )

    def _with_backend(self, backend: tokenizers.Tokenizer) -> "Tokenizer":
        changed = Tokenizer(backend, name=self.name, stated=self.stated, conventions=self.conventions)
        changed.text_counts = self.text_counts
        return changed

    def parsing_control_tokens(self, parse: bool | None) -> "Tokenizer":
        """With None, it reads them as it did when it was saved."""
        if parse is None or parse == self.conventions.parse_control_tokens:
            return self
        conventions = replace(self.conventions, parse_control_tokens=parse)
        return Tokenizer(self.backend, name=self.name, stated=self.stated, conventions=conventions)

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
        stated = replace(self.stated, stop_ids=stop_ids)
        return Tokenizer(self.backend, name=self.name, stated=stated, conventions=self.conventions)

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
        return [self.ids[token] for token in sentinel_tokens() if token in self.ids]

    def with_sentinels(self) -> "Tokenizer":
        """As in T5, they are added at the end of the vocabulary, the first of them last."""
        if self.sentinels:
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.add_special_tokens(sentinel_tokens()[::-1])
        return self._with_backend(backend)

    def encode(self, texts: Sequence[str], *, count: bool = True) -> list[list[int]]:
        """With `count`, what the ids do not keep of the texts is added to `text_counts`."""
        if self._subwords:
            encoded = list(map(self._subwords.encode, texts))
        else:
            encoded = [x.ids for x in self._encoder.encode_batch_fast(list(texts), add_special_tokens=False)]
            encoded = (
                list(map(self._split_special_tokens, encoded)) if self._special_token_pieces else encoded
            )
        if count:
            self.text_counts.add(texts, encoded)
        return encoded

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self._encoder.encode(text, add_special_tokens=False)
        self.text_counts.add([text], [encoded.ids])
        pieces = {} if self.conventions.is_earlier else self._special_token_pieces
        parts = [pieces.get(id_, [id_]) for id_ in encoded.ids]
        offsets = [span for span, ids in zip(encoded.offsets, parts, strict=True) for _ in ids]
        return [id_ for ids in parts for id_ in ids], offsets

    def _unknown_parts(self, text: str) -> list[str]:
        encoded = self._encoder.encode(text, add_special_tokens=False)
        unknown = self.find("unk")
        parts = [
            text[slice(*span)]
            for id_, span in zip(encoded.ids, encoded.offsets, strict=True)
            if id_ == unknown
        ]
        return [part for part in parts if part != self.specials["unk"]]

    def encode_parts(self, parts: Sequence[str], continues: Sequence[bool]) -> list[list[int]]:
        """Of long texts that were cut before white space. `continues` is false for the first part of each."""
        if not self._marks_start:
            return self.encode(parts)
        # After a word, a part does not get the space with which SentencePiece starts a text.
        [anchor] = self.encode([_ANCHOR], count=False)
        is_anchored = [goes_on and part[:1].isspace() for part, goes_on in zip(parts, continues, strict=True)]
        encoded = self.encode([_ANCHOR * each + part for part, each in zip(parts, is_anchored, strict=True)])
        return [ids[len(anchor) :] if each else ids for ids, each in zip(encoded, is_anchored, strict=True)]

    @functools.cached_property
    def _marks_start(self) -> bool:
        """Whether a text has other ids at the start than after a word."""
        if self.conventions.is_earlier or self._subwords:
            return False
        rests = [" a", "\na"]
        anchor, *alone = self.encode([_ANCHOR, *rests], count=False)
        joined = self.encode([_ANCHOR + rest for rest in rests], count=False)
        return all(ids[: len(anchor)] == anchor for ids in joined) and joined != [anchor + x for x in alone]

    @functools.cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        """The library reads all special tokens as text, or none. So here only control tokens are special."""
        whole = special_tokens_of(self.backend).keys() - self._read_as_text
        if not whole:
            return self.backend
        added = [
            token | {"special": False} if token["content"] in whole else token
            for token in self._tokenizer_json["added_tokens"]
        ]
        encoder = tokenizers.Tokenizer.from_str(json.dumps(self._tokenizer_json | {"added_tokens": added}))
        encoder.encode_special_tokens = True
        return encoder

    def truncated(self, ids: list[int], length: int) -> list[int]:
        if self.conventions.truncation_side == "left":
            return ids[max(len(ids) - length, 0) :]
        return ids[:length]

    def _split_special_tokens(self, ids: list[int]) -> list[int]:
        if self._special_token_pieces.keys().isdisjoint(ids):
            return ids
        return [part for id_ in ids for part in self._special_token_pieces.get(id_, [id_])]

    @functools.cached_property
    def _special_token_pieces(self) -> dict[int, list[int]]:
        """For each control token, its text in ordinary pieces.

        A unigram model has `</s>` among its pieces, and so would find that token in someone's text.
        """
        model = self.backend.model
        if not isinstance(model, tokenizers.models.Unigram) or self.conventions.parse_control_tokens:
            return {}
        tokens = {token for role, token in self.specials.items() if role != "unk"}
        if not self.conventions.is_earlier:
            tokens |= set(self._control_tokens) - {self.specials.get("unk")}
        replacements = {}
        for token in tokens:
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
        """With the markers, but without control tokens, and with the `sentinels` only if they are wanted."""
        if self._subwords:
            return self._subwords.decode(ids)
        spaced = self._spaced_markers | set(self.sentinels if sentinels else ())
        shown = [id_ for id_ in ids if id_ in spaced or id_ not in self._hidden_ids]
        parts = (
            " ".join(map(self.spell, run))
            if is_spaced
            else self.backend.decode(list(run), skip_special_tokens=False)
            for is_spaced, run in itertools.groupby(shown, spaced.__contains__)
        )
        text = " ".join(filter(None, parts))
        return cleaned_up(text) if self.conventions.clean_up_spaces else text

    @functools.cached_property
    def _hidden_ids(self) -> frozenset[int]:
        return frozenset([*map(self.ids.__getitem__, self._control_tokens), *self.sentinels])

    @functools.cached_property
    def _spaced_markers(self) -> frozenset[int]:
        """Where each word is marked, the ids do not say whether a marker had spaces. It usually has."""
        markers = self.stated.markers if self._marks_each_word else ()
        return frozenset(map(self.ids.__getitem__, markers)) - self._hidden_ids

    @property
    def _marks_each_word(self) -> bool:
        """As T5's does, which has no other way to spell one."""
        return "WhitespaceSplit" in step_types(self.backend.pre_tokenizer)

    def spell(self, id_: int) -> str:
        """The token of an id, as the vocabulary has it."""
        return self.backend.id_to_token(int(id_)) or f"<{id_}>"

    def readable(self, ids: Sequence[int]) -> str:
        """Some tokens as people read them, with the special ones spelt out."""
        if self._subwords:
            return self._subwords.decode(ids) or " ".join(map(self.spell, ids))
        if self.backend.decoder is None:
            return " ".join(map(self.spell, ids))
        return self.backend.decode(list(ids), skip_special_tokens=False)

    @functools.cached_property
    def continuation(self) -> "Tokenizer":
        """For text that goes on from other text, and so without the space that SentencePiece puts first."""
        steps = {step: self._tokenizer_json[step] for step in ("normalizer", "pre_tokenizer", "decoder")}
        changed = _without_prefix_space(steps)
        if changed == steps or (self._marks_each_word and not self.conventions.is_earlier):
            return self
        backend = tokenizers.Tokenizer.from_str(json.dumps(self._tokenizer_json | changed))
        return self._with_backend(backend)

    def with_prefix_space(self) -> "Tokenizer":
        """One that reads a lone word as it would inside a sentence, which for bytes is after a space."""
        if not isinstance(self.backend.pre_tokenizer, tokenizers.pre_tokenizers.ByteLevel):
            return self
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.pre_tokenizer.add_prefix_space = True
        return self._with_backend(backend)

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
        parts = [self.ids, model.get("merges"), steps]
        # Only what is there is added, so that the stores and indexes of most tokenizers keep their hash.
        if whole := self._unusual_added_tokens():
            parts.append(whole)
        if self._marks_start:
            parts.append("marks the start once")
        return fingerprint(*parts)

    @functools.cached_property
    def cache_key(self) -> str:
        """Also covers the special tokens that go around a text, and where it is truncated."""
        template = self._tokenizer_json["post_processor"]
        return fingerprint(
            self.fingerprint, template, self.specials, self._read_as_text, repr(self.conventions)
        )

    def _unusual_added_tokens(self) -> list[dict[str, Any]]:
        """Those that are read whole, except where that follows from the vocabulary."""

        def is_unusual(token: dict[str, Any]) -> bool:
            if token["special"]:
                return token["content"] not in self._read_as_text
            has_flags = token["lstrip"] or token["rstrip"] or token["single_word"] or not token["normalized"]
            is_piece = self.backend.model.token_to_id(token["content"]) is not None
            return (has_flags or is_piece) and not self.conventions.is_earlier

        return list(filter(is_unusual, self._tokenizer_json["added_tokens"]))

    def is_earlier_reading_of(self, other: "Tokenizer") -> bool:
        """Whether this may be what a version before format 3 made of the other's files."""
        smaller, larger = sorted((self.ids, other.ids), key=len)
        return self.conventions.is_earlier and smaller.items() <= larger.items()

    @functools.cached_property
    def _tokenizer_json(self) -> dict[str, Any]:
        return json.loads(self.backend.to_str())

    def save(
        self, folder: Path, *, max_length: int | None = None, pad: int | None = None, types: bool = True
    ) -> None:
        """Write the files from which `transformers.AutoTokenizer` makes the same tokenizer.

        `types` says whether its model is to be given token types.
        """
        roles = {**self.stated.tokens, **self.specials}
        config: dict[str, Any] = {f"{role}_token": token for role, token in roles.items()}
        with_ids = {role: (token, self.ids[token]) for role, token in self.specials.items()}
        bert_keys = classes.bert_keys(self.backend, self._tokenizer_json, with_ids)
        config |= bert_keys or {"tokenizer_class": "PreTrainedTokenizerFast"}
        conventions = replace(self.conventions, token_types=types and self.conventions.token_types)
        config |= conventions.to_json(is_bpe=isinstance(self.backend.model, tokenizers.models.BPE))
        if self.stated.markers:
            config["additional_special_tokens"] = sorted(self.stated.markers, key=self.ids.__getitem__)
        if not conventions.is_earlier:
            config[CONTROL_KEY] = self._control_tokens
        if self.stop_ids != self._eos_ids:
            config[STOP_IDS_KEY] = self.stop_ids
        config["add_prefix_space"] = classes.adds_prefix_space(self.backend)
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
