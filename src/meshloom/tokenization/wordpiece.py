"""BERT's WordPiece tokenizer: from a vocabulary, or trained so that the same text gives the same one."""

from collections import Counter
from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from meshloom.errors import require
from meshloom.tokenization.chunks import even_sample

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def from_vocabulary(vocabulary: Sequence[str], *, lowercase: bool) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(model(vocabulary))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = template(*((each, vocabulary.index(each)) for each in ("[CLS]", "[SEP]")))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(list(SPECIALS))
    return tokenizer


def model(vocabulary: Sequence[str]) -> models.WordPiece:
    return models.WordPiece({token: index for index, token in enumerate(vocabulary)}, unk_token="[UNK]")


def template(cls: tuple[str, int], sep: tuple[str, int]) -> processors.PostProcessor:
    """Each is a token with its id."""
    single = [f"{cls[0]}:0", "$A:0", f"{sep[0]}:0"]
    return processors.TemplateProcessing(single, [*single, "$B:1", f"{sep[0]}:1"], [cls, sep])


def train(texts: Iterable[str], *, size: int, lowercase: bool) -> tokenizers.Tokenizer:
    """A tokenizer of at most `size` tokens, learnt from an even sample of the texts."""
    sample = even_sample(texts)
    normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer

    def continues_word(letter: str) -> bool:
        return len(pre_tokenizer.pre_tokenize_str(normalizer.normalize_str("a" + letter))) == 1

    counts: Counter[str] = Counter()
    for raw, count in Counter("".join(sample)).items():
        for letter in "".join(normalizer.normalize_str(raw).split()):
            counts[letter] += count
    require(counts, "The data holds no text to train a tokenizer on. Check it with `meshloom data preview`.")
    # A letter takes up to two entries, so this leaves a third of the vocabulary or more for longer pieces.
    by_frequency = sorted(counts, key=lambda letter: (-counts[letter], letter))
    alphabet = sorted(by_frequency[: size // 3])
    inside_words = list(filter(continues_word, alphabet))

    # The trainer breaks ties by id, and numbers the "##" letters in the order of a randomly seeded hash map.
    # Giving them their ids beforehand, and choosing the alphabet for it, leaves nothing to chance.
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*SPECIALS, *(f"##{letter}" for letter in inside_words)],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sample, trainer)
    ids = tokenizer.get_vocab()
    return from_vocabulary(sorted(ids, key=ids.__getitem__), lowercase=lowercase)
