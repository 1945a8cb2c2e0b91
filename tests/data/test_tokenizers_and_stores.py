import json
import shutil
from pydoc_data.topics import topics

import pytest
from helpers import MASK, SEP, VOCAB, assert_same_trees, small_job

from meshloom import InputError
from meshloom.tokenization import wordpiece
from meshloom.tokenization.chunks import even_sample, split_text
from meshloom.tokenization.loading import load_tokenizer


def test_training_gives_the_same_tokenizer_every_time():
    # More rare letters than the alphabet holds, all equally common, and plenty of tied pairs.
    texts = [*list(topics.values())[:20], " ".join(chr(0x4E00 + n) for n in range(400))]
    trained = [wordpiece.train(texts, size=900, lowercase=True) for _ in range(4)]
    assert len({tokenizer.to_str() for tokenizer in trained}) == 1
    assert trained[0].get_vocab_size() == 900
    assert trained[0].encode("The statement").tokens == ["[CLS]", "the", "statement", "[SEP]"]


def test_a_large_corpus_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr("meshloom.tokenization.chunks.SAMPLE_CHARACTERS", 100)
    assert even_sample(f"{n:04}" for n in range(1000)) == [f"{n:04}" for n in range(0, 1000, 64)]


def test_cutting_a_long_line_does_not_change_its_tokens(corpus):
    tokenizer = load_tokenizer(str(corpus.vocab))
    text = corpus.text.read_text()
    assert [id_ for ids in tokenizer.encode(list(split_text(text, 50))) for id_ in ids] == tokenizer.encode(
        [text]
    )[0]


def test_special_tokens_in_the_text_are_text(corpus):
    assert not {MASK, SEP} & set(load_tokenizer(str(corpus.vocab)).encode(["w1 [MASK] [SEP]"])[0])


def test_a_vocab_file_from_windows_reads_the_same(corpus, tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*VOCAB, "", ""]).encode("utf-8-sig"))
    assert load_tokenizer(str(tmp_path)).fingerprint == load_tokenizer(str(corpus.vocab)).fingerprint


def test_a_vocabulary_with_capitals_keeps_case_unless_told_otherwise(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCAB[:5], "the", "The"]))
    assert load_tokenizer(str(tmp_path)).encode(["The"]) == [[6]]
    assert load_tokenizer(str(tmp_path), lowercase=True).encode(["The"]) == [[5]]
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert load_tokenizer(str(tmp_path / "vocab.txt")).encode(["The"]) == [[5]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", "a\nb", r"lacks \[PAD\]"),
        ("vocab.txt", "\n".join([*VOCAB[:5], "", "a"]), "vocab.txt:6: an empty line"),
        ("tokenizer.json", "{}", "not a tokenizer.json"),
        ("other.txt", "", "has neither tokenizer.json nor vocab.txt"),
    ],
)
def test_a_bad_tokenizer_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_tokenizer(str(tmp_path))


def test_the_cache_follows_content_and_not_names(corpus, tmp_path):
    def store(path):
        return small_job(corpus, {"data.paths": path}).batches.examples.store.folders

    copy = shutil.copy(corpus.text, tmp_path / "copy")
    assert store(copy) == store(corpus.text)
    copy.write_text(corpus.text.read_text().replace("w1 ", "w2 "))
    assert store(copy) != store(corpus.text)


@pytest.fixture
def prepared(corpus, cli, tmp_path):
    status, out, _ = cli(
        "data", "prepare", corpus.text, "--tokenizer", corpus.vocab, "--out", tmp_path / "s", "--json"
    )
    assert (status, json.loads(out)["records"]) == (0, 40)
    return tmp_path / "s"


def test_a_prepared_store_is_data_with_its_own_tokenizer(corpus, prepared):
    from_store = small_job(corpus, {"data.paths": [prepared, corpus.text], "data.tokenizer": None})
    from_text = small_job(corpus, {"data.paths": [corpus.text, corpus.text]})
    assert_same_trees(from_store.batches[3].arrays, from_text.batches[3].arrays)


def test_a_store_refuses_another_tokenizer_and_notices_damage(corpus, prepared, tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(VOCAB[:-1]))
    with pytest.raises(InputError, match="prepared with another tokenizer"):
        small_job(corpus, {"data.paths": prepared, "data.tokenizer": tmp_path / "vocab.txt"})
    next(prepared.glob("*.bin")).write_bytes(b"short")
    with pytest.raises(InputError, match="missing or cut short"):
        small_job(corpus, {"data.paths": prepared})
