"""The steps that each tokenizer class of `transformers` builds, and the tokens that it puts around a text."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from meshloom.tokenization import wordpiece
from meshloom.tokenization.folder.config import FolderConfig
from meshloom.tokenization.spm import SPACE

_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Steps:
    normalizer: normalizers.Normalizer | None
    pre_tokenizer: pre_tokenizers.PreTokenizer
    decoder: decoders.Decoder


def flattened(step: Any) -> Iterator[dict[str, Any]]:
    """The steps in a normalizer, a pre-tokenizer or a decoder, as tokenizer.json has them."""
    pending = [json.loads(step.__getstate__())] if step is not None else []
    while pending:
        each = pending.pop()
        if each["type"] == "Sequence":
            pending += each.get("normalizers", []) + each.get("pretokenizers", []) + each.get("decoders", [])
        else:
            yield each


def step_types(step: Any) -> set[str]:
    return {each["type"] for each in flattened(step)}


def bert_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    is_stated = config.keys.get("strip_accents") is not None  # Or else it follows the letter case.
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.flag("strip_accents", False) if is_stated else None,
        lowercase=config.flag("do_lower_case", True),
    )
    return Steps(normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece())


def byte_level_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=config.flag("add_prefix_space", False))
    return Steps(None, pre_tokenizer, decoders.ByteLevel())


def qwen2_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    words = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(config.flag("add_prefix_space", False), use_regex=False)
    return Steps(normalizers.NFC(), pre_tokenizers.Sequence([words, as_bytes]), decoders.ByteLevel())


def llama_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    decoding = _byte_fallback_decoders()
    scheme = "never"
    if config.flag("add_prefix_space", True):
        scheme = "always" if config.flag("legacy", False) else "first"
        decoding.append(decoders.Strip(" ", left=1))
    return Steps(None, pre_tokenizers.Metaspace(SPACE, scheme, split=False), decoders.Sequence(decoding))


def gemma_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return Steps(normalizers.Replace(" ", SPACE), pre_tokenizer, decoders.Sequence(_byte_fallback_decoders()))


def _byte_fallback_decoders() -> list[decoders.Decoder]:
    return [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]


def t5_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    return _unigram_steps(_precompiled(backend), add_prefix_space=True)


def xlm_roberta_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    return _unigram_steps(_precompiled(backend), add_prefix_space=config.flag("add_prefix_space", True))


def albert_steps(backend: tokenizers.Tokenizer, config: FolderConfig) -> Steps:
    steps: list[normalizers.Normalizer] = [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
    if not config.flag("keep_accents", False):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if config.flag("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    if (precompiled := _precompiled(backend)) is not None:
        steps.append(precompiled)
    return _unigram_steps(normalizers.Sequence(steps), add_prefix_space=config.flag("add_prefix_space", True))


def _unigram_steps(normalizer: normalizers.Normalizer | None, *, add_prefix_space: bool) -> Steps:
    scheme = "always" if add_prefix_space else "never"
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, scheme)]
    decoder = decoders.Sequence([decoders.Metaspace(SPACE, scheme), decoders.ByteFallback()])
    return Steps(normalizer, pre_tokenizers.Sequence(words), decoder)


def _precompiled(backend: tokenizers.Tokenizer) -> normalizers.Normalizer | None:
    """SentencePiece's own rules for characters."""
    for step in flattened(backend.normalizer):
        if step["type"] == "Precompiled":
            return normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))
    return None


def bert_template(roles: Mapping[str, tuple[str, int]]) -> processors.PostProcessor:
    return wordpiece.template(roles["cls"], roles["sep"])


def roberta_template(roles: Mapping[str, tuple[str, int]]) -> processors.PostProcessor:
    return processors.RobertaProcessing(roles["sep"], roles["cls"], add_prefix_space=False)


def xlm_roberta_template(roles: Mapping[str, tuple[str, int]]) -> processors.PostProcessor:
    return processors.RobertaProcessing(
        roles["eos"], roles["bos"], trim_offsets=False, add_prefix_space=False
    )


def t5_template(roles: Mapping[str, tuple[str, int]]) -> processors.PostProcessor:
    end = roles["eos"][0]
    return processors.TemplateProcessing(["$A", end], ["$A", end, "$B", end], [roles["eos"]])
