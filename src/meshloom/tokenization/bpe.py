"""Byte-level BPE tokenizers: GPT-2's from its two files, or one trained on some text."""

from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from meshloom.tokenization.chunks import even_sample

END = "<|endoftext|>"
_ROBERTA = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def from_vocabulary(
    ids: dict[str, int], merges: list[tuple[str, str]], *, usual_specials: bool = True
) -> tokenizers.Tokenizer:
    """With `usual_specials`, their spellings tell which tokens are special, and whether it is RoBERTa's."""
    tokenizer = _byte_level_tokenizer(models.BPE(ids, merges))
    if not usual_specials:
        return tokenizer
    tokenizer.add_special_tokens([token for token in (END, *_ROBERTA) if token in ids])
    if "<s>" in ids and "</s>" in ids:
        ends = (("</s>", ids["</s>"]), ("<s>", ids["<s>"]))
        tokenizer.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
    return tokenizer


def train(texts: Iterable[str], *, size: int) -> tokenizers.Tokenizer:
    """At most `size` tokens, but never fewer than the 256 bytes and the end token. It is deterministic."""
    return _trained(_byte_level_tokenizer(models.BPE()), texts, size=size, specials=[END])


def train_for_pairs(texts: Iterable[str], *, size: int, lowercase: bool) -> tokenizers.Tokenizer:
    """For an encoder-decoder: with T5's first three ids, and no difference between kinds of white space."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    steps = [normalizers.NFC(), normalizers.Replace(tokenizers.Regex(r"\s+"), " "), normalizers.Strip()]
    if lowercase:
        steps.append(normalizers.Lowercase())
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", "$A </s> $B </s>", [("</s>", 1)])
    return _trained(tokenizer, texts, size=size, specials=["<pad>", "</s>", "<unk>"])


def _trained(
    tokenizer: tokenizers.Tokenizer, texts: Iterable[str], *, size: int, specials: list[str]
) -> tokenizers.Tokenizer:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(even_sample(texts), trainer)
    return tokenizer


def _byte_level_tokenizer(model: models.BPE) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
