"""Random words and a tokenizer for them, so that meshloom's own data pipeline makes the batches."""

from pathlib import Path

import numpy as np
import tokenizers

from meshloom.tokenization import bpe, wordpiece

_BATCHES = 4  # A longer run goes through them again, in another order.


def write_data(folder: Path, *, is_bert: bool, batch: int, length: int, vocab: int) -> dict[str, Path]:
    """The options of a recipe. Every example fills its row, so that neither side needs a mask."""
    specials = list(wordpiece.SPECIALS) if is_bert else [bpe.END]
    words = np.array([f"w{number}" for number in range(vocab - len(specials))])
    vocabulary = [*specials, *words.tolist()]
    # Zipf's law, as in real text. Frequent words contend for their rows in the embeddings' gradient.
    frequencies = 1 / np.arange(1, len(words) + 1)
    shape = (_BATCHES * batch, length - 3 if is_bert else length)  # BERT adds [CLS] and two [SEP].
    lines = np.random.default_rng(0).choice(words, shape, p=frequencies / frequencies.sum())

    data = folder / "words.txt"
    data.write_text(("\n\n" if is_bert else "\n").join(map(" ".join, lines)))
    if is_bert:
        tokenizer = folder / "vocab.txt"
        tokenizer.write_text("\n".join(vocabulary))
    else:
        tokenizer = folder / "words.json"
        _word_level(vocabulary).save(str(tokenizer))
    return {"data": data, "tokenizer": tokenizer}


def _word_level(vocabulary: list[str]) -> tokenizers.Tokenizer:
    ids = {word: number for number, word in enumerate(vocabulary)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=bpe.END))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens([bpe.END])
    return tokenizer
