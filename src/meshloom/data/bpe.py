"""GPT-2's byte-level BPE tokenizer: from its two files, or trained on some text."""

from collections.abc import Iterable

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from meshloom.data.text import even_sample

END = "<|endoftext|>"
_ROBERTA = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")


def from_vocabulary(ids: dict[str, int], merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    tokenizer = _around(models.BPE(ids, merges))
    tokenizer.add_special_tokens([token for token in (END, *_ROBERTA) if token in ids])
    if "<s>" in ids and "</s>" in ids:
        ends = (("</s>", ids["</s>"]), ("<s>", ids["<s>"]))
        tokenizer.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
    return tokenizer


def train(texts: Iterable[str], *, size: int) -> tokenizers.Tokenizer:
    """At most `size` tokens, but never fewer than the 256 bytes and the end. The result repeats."""
    tokenizer, alphabet = _around(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(even_sample(texts), trainer)
    return tokenizer


def _around(model: models.BPE) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
