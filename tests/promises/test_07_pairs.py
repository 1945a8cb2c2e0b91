"""Promises 7 and 8 for pairs of texts: what is read, and the examples that it becomes."""

import json
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from labelled import text, tiny_config

import meshloom as ml
from meshloom.data.batches import StepsByTokens
from meshloom.data.config import DataConfig
from meshloom.data.order import MixedOrder, MixtureSource
from meshloom.data.table import Table
from meshloom.jobs.task_job import task_job
from meshloom.tasks.seq2seq.config import Part, Seq2SeqConfig, TextConfig
from meshloom.tasks.seq2seq.metrics import text_scores
from meshloom.tasks.seq2seq.mixture import mixing_rates
from meshloom.tasks.seq2seq.texts import pairs, read_pairs
from meshloom.tokenization.loading import load_tokenizer

PAIRS = [("Ein Hund rennt.", "A dog runs."), ("Zwei & drei", 'Two "and" three'), ("Straße <1>", "Street <1>")]


def read(folder, *contents, name="data", wording=None, labelled=True, **reading):
    paths = [folder / f"{number}{name}" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    data = DataConfig(paths=(str(paths[0]),), target_paths=tuple(map(str, paths[1:])), **reading)
    table = Table.of(read_pairs(data, labelled=labelled))
    return [pair[:2] for pair in pairs(table, data, wording or TextConfig(), Counter(), labelled=labelled)]


def sgml(side, order=(0, 1, 2)):
    documents = (
        f'<doc docid="d{n}">\n<p>\n<seg id="1"> {PAIRS[n][side]} </seg>\n</p>\n</doc>\n' for n in order
    )
    return f'<srcset setid="x">\n{"".join(documents)}</srcset>\n'


def lines(side, end="\n"):
    return "".join(pair[side] + end for pair in PAIRS)


TSV = "".join(f"{a}\t{b}\n" for a, b in PAIRS)
FILES = {
    "lines.txt": (lines(0), lines(1)),
    "saved elsewhere.txt": (lines(0, "\r\n").encode("utf-16"), "\ufeff" + lines(1, "\r") + "\r\r"),
    "stray CR.txt": (lines(0).replace("Hund ", "Hund\r"), lines(1).rstrip()),
    "wmt.sgm": (sgml(0).replace("<1>", "&lt;1&gt;"), sgml(1, (2, 0, 1))),
    "half.sgm": (sgml(0), lines(1)),
    "bare.tsv": (TSV,),
    "languages.tsv": ("de\ten\n" + TSV,),
    "named.tsv": ("Target\tSource\n" + "".join(f"{b}\t{a}\n" for a, b in PAIRS),),
    "named.jsonl": ("\n".join(json.dumps({"id": 1, "target": b, "input": a}) for a, b in PAIRS),),
    "hub.jsonl": ("\n".join(json.dumps({"translation": {"de": a, "en": b}}) for a, b in PAIRS),),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_pairs(tmp_path, name):
    assert read(tmp_path, *FILES[name], name=name) == PAIRS


def test_the_first_pair_is_no_header_when_columns_are_chosen_by_number(tmp_path):
    table = "".join(f"{b}\t{a}\tcredit {a[0]}\n" for a, b in PAIRS)
    assert read(tmp_path, table, name=".tsv", text_field="2", label_field="1") == PAIRS


def test_an_empty_line_keeps_its_place(tmp_path):
    assert read(tmp_path, "a\n\nc\u2028d\ne\n", "A\nB\n\nE\n") == [
        ("a", "A"),
        ("", "B"),
        ("c\u2028d", ""),
        ("e", "E"),
    ]
    assert read(tmp_path, "a b\n\nc d e\n", labelled=False) == [("a b", ""), ("", ""), ("c d e", "")]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (("a\nb\nc\n", "A\nB\n"), "has 3 lines, and .* has 2 lines"),
        ((sgml(0), sgml(1).replace("d1", "d7")), ":9: .* no single segment 1 of the document 'd1'"),
        ((sgml(0).replace("</seg>", "", 1), lines(1)), ":4: <seg> and </seg> do not match"),
        ((lines(0),), "--target-data"),
        (("\n\n", "a\n"), "has no text"),
    ],
)
def test_files_that_do_not_pair_are_refused(tmp_path, contents, message):
    with pytest.raises(ml.InputError, match=message):
        read(tmp_path, *contents)


def test_wmt_s_own_files(shared):
    source, target = (str(shared / f"wmt/newstest2013-{name}.sgm") for name in ("src.en", "ref.de"))
    rows = list(read_pairs(DataConfig(paths=(source,), target_paths=(target,)), labelled=True))
    assert len(rows) == 3000
    assert rows[0].fields["source"] == "A Republican strategy to counter the re-election of Obama"


def test_templates_classes_and_functions(tmp_path):
    table = "Quality\t#1 String\t#2 String\n1\ta {b}\tc\n0\td\te\n"
    wording = TextConfig(
        prefix="p: ", template="{{{#1 string}}} {3}", target_template="{Quality}", classes=("no", "yes")
    )
    assert read(tmp_path, table, name=".tsv", wording=wording) == [
        ("p: {a {b}} c", "yes"),
        ("p: {d} e", "no"),
    ]
    (tmp_path / "mine.py").write_text("def flip(row): return row['#2 String'], row['Quality']")
    wording = TextConfig(preprocess=f"{tmp_path}/mine.py:flip")
    assert read(tmp_path, table, name=".tsv", wording=wording) == [("c", "1"), ("e", "0")]
    with pytest.raises(
        ml.InputError, match=r":2: the template has \{a.__class__\}, but the columns are Quality"
    ):
        read(tmp_path, table, name=".tsv", wording=TextConfig(template="{a.__class__}"))


def test_text_scores_by_hand():
    scores = text_scores(
        ["the cat sat down", "A dog!"],
        ["the cat sat down", "dog"],
        TextConfig(metrics=("bleu", "rouge", "accuracy", "exact_match", "f1")),
    )
    assert scores["bleu"] == pytest.approx(100 * (5 / 7 * 3 / 5 * 2 / 3) ** 0.25)
    assert scores["bleu_signature"].startswith("nrefs:1|case:mixed|eff:no|tok:13a|smooth:exp|version:")
    assert [scores[name] for name in ("rouge_l", "accuracy", "exact_match", "f1")] == pytest.approx(
        [5 / 6, 0.5, 1, 1]
    )
    classes = TextConfig(metrics=("f1",), classes=("no", "yes"))
    assert text_scores(["yes", "what", "yes"], ["yes", "no", "yes"], classes) == {"f1": pytest.approx(0.8)}


@pytest.mark.parametrize(("kind", "fallback"), [("unigram", False), ("bpe", True)])
def test_a_sentencepiece_model_gives_its_own_ids(tmp_path, kind, fallback):
    texts = [text(n, 20) for n in range(200)]
    file = tmp_path / "pieces.model"
    options = {
        "model_type": kind,
        "vocab_size": 60 + 256 * fallback,
        "byte_fallback": fallback,
        "minloglevel": 2,
    }
    with file.open("wb") as out:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=out, **options)
    ours = load_tokenizer(str(file))
    theirs = sentencepiece.SentencePieceProcessor(str(file))
    tried = [*texts[:20], "  w1 \u00a0 \uff572 ", "w1 </s> é", ""]
    assert ours.encode(tried) == theirs.encode(tried)
    assert ours.decode(theirs.encode(texts[5])) == texts[5]
    file.write_bytes(file.read_bytes()[:99])
    with pytest.raises(ml.InputError, match="not a whole SentencePiece model"):
        load_tokenizer(str(file))


def examples(job, step):
    rows = jax.tree.map(lambda x: x[0], job.batches[step].arrays)
    for row, ids in enumerate(rows.source.segment_ids):
        for n in set(ids) - {0}:
            source = rows.source.ids[row][ids == n]
            target = rows.labels[row][rows.target.segment_ids[row] == n]
            yield source.tolist(), target.tolist()


@pytest.mark.parametrize(("overlong", "count"), [("truncate", 3), ("drop", 1)])
def test_long_pairs_are_truncated_or_dropped_but_all_are_scored(labelled, tmp_path, overlong, count):
    (file := tmp_path / "pairs.tsv").write_text(
        f"source\ttarget\nw1\tw2\n{'w3 ' * 9}\tw4\nw5\t{'w6 ' * 4}\nw7\t\n"
    )
    settings = {"data.length": 8, "data.target_length": 4, "task.overlong": overlong, "train.batch": count}
    job = task_job(tiny_config(labelled, "translate", settings, data=file, eval_data=file))
    expected = [([6, 3], [7, 3]), ([8] * 7 + [3], [9, 3]), ([10, 3], [11, 11, 11, 3])]
    assert sorted(examples(job, 0)) == expected[:count]
    assert job.held_out["eval"].sampled == 4


def test_span_corruption_loses_nothing_and_drops_its_share(labelled):
    count = len(task_job(tiny_config(labelled, "spans", {"data.length": 60})).train.dataset.examples)
    job = task_job(tiny_config(labelled, "spans", {"data.length": 60, "train.batch": count}))
    marks = job.tokenizer.sentinels
    end = job.tokenizer.end

    def restored(source, target):
        assert source[-1] == target[-1] == end
        used = [token for token in source if token in marks]
        assert used == marks[: len(used)] == [token for token in target if token in marks]
        spans = np.split(target[:-1], [target.index(mark) for mark in used])[1:]
        assert min(map(len, spans)) > 1
        return [
            int(t)
            for token in source[:-1]
            for t in (spans[used.index(token)][1:] if token in used else [token])
        ]

    (whole,) = job.tokenizer.encode([(labelled / "text.txt").read_text()])
    window = 66  # 10 tokens go, in 3 spans, which leaves 56, 3 sentinels and the end.
    first = sorted(examples(job, 0))
    second = sorted(examples(job, 1))
    for epoch in (first, second):
        assert sorted(restored(*each) for each in epoch) == sorted(
            whole[n : n + window] for n in range(0, len(whole) - 1, window)
        )
    assert Counter((len(a), len(b)) for a, b in first).most_common(1)[0][0] == (60, 14)
    assert sum(each in second for each in first) < 2


@settings(max_examples=25)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=60), st.integers(40, 200))
def test_a_step_takes_as_many_tokens_as_fit(lengths, tokens):
    lengths = np.array(lengths)
    steps = StepsByTokens(tokens, lambda start, stop: lengths[start:stop], steps=None, total=len(lengths))
    endless = StepsByTokens(
        tokens, lambda start, stop: np.resize(lengths, stop)[start:], steps=10**6, total=None
    )
    spans = [steps.span(step) for step in range(len(steps))]
    assert [n for span in spans for n in range(*span)] == list(range(len(lengths)))
    for start, stop in [*spans[:-1], *map(endless.span, range(0, 2000, 97))]:
        taken = np.take(lengths, range(start, stop + 1), mode="wrap")
        assert taken[:-1].sum() <= tokens < taken.sum()


@given(
    st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 5)), min_size=1, max_size=4), st.integers(0, 299)
)
def test_a_mixture_keeps_its_rates_at_every_index_and_can_start_anywhere(sources, start):
    shares = tuple(MixtureSource(10 * n, size, rate) for n, (size, rate) in enumerate(sources))
    order = MixedOrder(1, 3, shares)
    index = order.take(0, 300).index
    assert order.take(start, 300).index.tolist() == index[start:].tolist()
    for share in shares:
        mine = index // 10 == share.start // 10
        rate = share.rate / sum(each.rate for each in shares)
        assert np.abs(mine.cumsum() - rate * np.arange(1, 301)).max() <= len(shares) / 2
        assert np.ptp(np.bincount(index[mine] - share.start, minlength=share.size)) <= 1


@pytest.mark.parametrize(
    ("rates", "temperature", "expected"),
    [
        ((1, 3), 1, [0.25, 0.75]),
        ((None, None), 1, [0.1, 0.9]),
        ((None, None), 2, [0.25, 0.75]),
        ((0.4, None), 1, [0.4, 0.6]),
    ],
)
def test_rates(rates, temperature, expected):
    config = Seq2SeqConfig(
        mixture={"a": Part(rate=rates[0]), "b": Part(rate=rates[1])}, temperature=temperature
    )
    assert mixing_rates({"a": 10, "b": 90}, config) == pytest.approx(expected)


def test_a_guessed_direction_holds_for_later_files(labelled, tmp_path):
    (tmp_path / "train.csv").write_text("de,en\nw1,w2\n")
    (tmp_path / "dev.csv").write_text("en,de\nw4,w3\n")
    job = task_job(
        tiny_config(labelled, "translate", data=tmp_path / "train.csv", eval_data=tmp_path / "dev.csv")
    )
    assert (job.config.data.text_field, job.held_out["eval"].dataset.references) == ("de", ["w4"])


def test_a_prompt_gets_the_wording_and_may_hold_sentinels(labelled):
    job = task_job(tiny_config(labelled, "seq2seq", {"task.prefix": "w1 ", "task.template": "{prompt} w2"}))
    tokenizer = job.tokenizer.with_sentinels()
    (prompt,) = replace(job.setup.generation, tokenizer=tokenizer).prompts(["w3 <extra_id_0>"], ["here"])
    assert prompt.ids == [6, 8, tokenizer.size - 1, 7, 3]
    assert tokenizer.decode(prompt.ids, sentinels=True) == "w1 w3 <extra_id_0> w2"
