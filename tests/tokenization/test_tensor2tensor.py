"""Tensor2Tensor's subword vocabularies. The ids here are those of its SubwordTextEncoder, release 1.15.7."""

import pytest
import tokenizers

import meshloom as ml
from meshloom.tokenization.loading import load_tokenizer

SUBWORDS = ["<pad>_", "<EOS>_", "the_", "th", "cat_", "ca", "cats", ", _", "\\u_", "'_", "ü", " ", "\r"]
SUBWORDS += list("acehst,.'<>/\\_u;0123456789")
IDS = {
    "the cat": [2, 4],
    "the cats, the  cat": [2, 6, 26, 7, 2, 11, 11, 26, 4],
    " the cat ": [11, 26, 2, 4, 11, 26],
    "a_c\\u'": [13, 26, 8, 14, 26, 25, 25, 26, 27, 26, 9],
    "a\ra\nü1.5": [13, 26, 12, 26, 13, 26, 25, 30, 29, 28, 26, 10, 30, 26, 20, 26, 34, 26],
    "</s>": [22, 24, 26, 17, 26, 23, 26],
    "": [],
}
OUTSIDE_THE_ALPHABET = {
    "caté the 😀": [5, 18, 25, 31, 32, 32, 28, 26, 2, 11, 25, 30, 31, 37, 34, 30, 31, 28, 26]
}


def write(path, subwords=SUBWORDS, *, quote="'", end="\n", encoding="utf-8"):
    path.write_bytes("".join(f"{quote}{subword}{quote}{end}" for subword in subwords).encode(encoding))
    return str(path)


@pytest.mark.parametrize(
    "form", [{}, {"end": "\r\n", "encoding": "utf-8-sig"}, {"encoding": "utf-16"}], ids=str
)
def test_texts_get_the_originals_ids_and_come_back_also_after_saving(form, tmp_path):
    load_tokenizer(write(tmp_path / "vocab.ende.32768", **form)).save(tmp_path / "saved")
    expected = IDS | OUTSIDE_THE_ALPHABET
    for name in ("vocab.ende.32768", "saved"):
        tokenizer = load_tokenizer(str(tmp_path / name))
        assert (tokenizer.special("pad"), tokenizer.end, tokenizer.size) == (0, 1, len(SUBWORDS))
        assert tokenizer.encode(list(expected)) == list(expected.values())
        assert [tokenizer.decode([*ids, 1, 0]) for ids in expected.values()] == list(expected)


def test_the_exported_file_gives_the_same_within_the_alphabet(tmp_path):
    load_tokenizer(write(tmp_path / "vocab")).save(tmp_path)
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    exported.encode_special_tokens = True
    for text, ids in IDS.items():
        assert exported.encode(text).ids == [*ids, 1]
        assert exported.decode(ids) == text
    assert exported.decode(exported.encode("caté").ids) == "cat\ufffd"


@pytest.mark.parametrize("number", ["55296", "1114112", "9" * 5000], ids=len)
def test_a_generated_number_that_is_no_character_still_decodes(number, tmp_path):
    tokenizer = load_tokenizer(write(tmp_path / "vocab"))
    assert tokenizer.decode([SUBWORDS.index(each) for each in f"\\{number};_"]) == "\u3013"


@pytest.mark.parametrize(
    ("subwords", "message"),
    [
        ([*SUBWORDS[:3], "", *SUBWORDS[3:]], "vocab:4: an empty line"),
        ([*SUBWORDS[:3], "a'\n'b\n", *SUBWORDS[3:]], "vocab:5: this subword lacks its quotes"),
        ([*SUBWORDS, "th"], "'th' is also on line 4"),
        (SUBWORDS[:-2], "lacks 8 9"),
    ],
)
def test_a_damaged_vocabulary_is_refused(subwords, message, tmp_path):
    with pytest.raises(ml.InputError, match=message):
        load_tokenizer(write(tmp_path / "vocab", subwords))
