"""Promise 13: a tokenizer's folder gives the ids that it gives in `transformers`, also once it is saved."""

import json
import logging
import shutil

import pytest
import sentencepiece
from labelled import tiny_config, write_lines
from peers import make, torch, transformers
from tokenizer_folders import CORPUS, change_json, train_sentencepiece, write_folder

import meshloom as ml
from meshloom.data.config import DataConfig
from meshloom.data.corpus import Corpus, Files
from meshloom.jobs.task_job import task_job
from meshloom.rundir.directory import RunDirectory
from meshloom.tasks.shared.batches import only_row
from meshloom.tokenization.folder.classes import warn_if_overruled
from meshloom.tokenization.loading import load_stored_tokenizer, load_tokenizer
from meshloom.tokenization.template import Template

TEXTS = [
    *CORPUS[:2],
    " The  Café ,\n\tcafe ``dog'' ﬁ 中文 it 's ",
    "the [E1] cat[/E1] [e1] dogs<sym>the <extra_id_1> cats [unused0] the",
]
CONTROL = "the [SEP] cat</s> <mask> [MASK]<|endoftext|> <eos> the"
MARKERS = ["[E1]", "[/E1]"]
PAIR = (CORPUS[0], TEXTS[3])
ROLES = ("pad", "unk", "bos", "eos", "cls", "sep", "mask")
TYPES = ["bert", "distilbert", "roberta", "bart", "xlm-roberta", "albert", "t5", "gpt2", "llama", "mistral"]
TYPES += ["qwen2", "qwen3"]
ONLY_WITH_JSON = ["gemma2", "gemma3_text", "modernbert"]


def listed(content, **flags):
    return {"keys": {"added_tokens_decoder": {"900": {"content": content, **flags}}}}


def keys(**stated):
    return {"keys": stated}


KEYS = [
    ("bert", keys(do_lower_case=False)),
    ("bert", keys(strip_accents=False)),
    ("bert", keys(tokenize_chinese_chars=False)),
    ("bert", keys(cls_token="[unused0]", sep_token="[unused1]")),
    ("bert", keys(unk_token="[unused1]")),
    ("bert", keys(model_input_names=["input_ids", "attention_mask"])),
    ("bert", keys(truncation_side="left")),
    ("bert", keys(additional_special_tokens=MARKERS)),
    ("bert", keys(extra_special_tokens=MARKERS[::-1], additional_special_tokens=["cats"])),
    ("bert", keys(extra_special_tokens={"subject_token": "[E1]"}, object_token="[/E1]")),
    ("bert", keys(additional_special_tokens=["[unused0]"])),
    ("bert", {"added_tokens": {"[/E1]": 41, "[E1]": 40}}),
    ("bert", {"added_tokens": {"[E1]": 40}, **keys(additional_special_tokens=["[E1]"])}),
    ("bert", {"special_tokens_map": {"additional_special_tokens": MARKERS}}),
    ("bert", {"special_tokens_map": {"sep_token": "[unused1]"}, **keys(sep_token="[SEP]")}),
    ("bert", listed("[E1]", normalized=False)),
    ("bert", listed("cat", single_word=True) | keys(pad_token="[NEW]")),
    ("roberta", keys(add_prefix_space=True)),
    ("bart", keys(cls_token="<mask>")),
    ("roberta", keys(mask_token={"__type": "AddedToken", "content": "[MASK]", "lstrip": True})),
    ("roberta", listed("[E1]", special=True, lstrip=True, rstrip=True)),
    ("gpt2", listed("cat", single_word=True)),
    ("gpt2", keys(add_prefix_space=True)),
    ("gpt2", keys(pad_token="[PAD]", additional_special_tokens=MARKERS)),
    ("qwen2", keys(add_prefix_space=True, tokenizer_class="LlamaTokenizer")),
    ("qwen3", keys(eos_token="<eos>", unk_token=None)),
    ("albert", keys(do_lower_case=False)),
    ("albert", keys(keep_accents=True)),
    ("albert", keys(add_prefix_space=False)),
    ("xlm-roberta", keys(add_prefix_space=False)),
    ("xlm-roberta", keys(additional_special_tokens=MARKERS)),
    ("t5", keys(clean_up_tokenization_spaces=True)),
    ("llama", keys(add_prefix_space=False)),
    ("llama", keys(legacy=True)),
]
KEYS_WITHOUT_JSON = [
    ("gpt2", keys(add_bos_token=True)),
    ("llama", keys(add_bos_token=True, add_eos_token=True)),
    ("mistral", keys(add_bos_token=True)),
    ("mistral", keys(legacy=False)),
    ("t5", keys(extra_ids=2)),
]
CASES = [(*case, with_json) for case in KEYS for with_json in (False, True)]
CASES += [(*case, False) for case in KEYS_WITHOUT_JSON]


def theirs(folder):
    """All that a tokenizer decides. The tests compare this with `ours`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pair = tokenizer(*PAIR, truncation=True, max_length=19)
    has_types = "token_type_ids" in pair or "model_input_names" in tokenizer.init_kwargs
    types = (
        pair if has_types else tokenizer(*PAIR, truncation=True, max_length=19, return_token_type_ids=True)
    )
    ids = tokenizer([*TEXTS, CONTROL]).input_ids
    return {
        "ids": ids,
        "pair": (pair.input_ids, types.get("token_type_ids", [0] * 19)),
        "decoded": tokenizer.batch_decode(ids[:3], skip_special_tokens=True),
        "roles": {role: id_ for role in ROLES if (id_ := getattr(tokenizer, f"{role}_token_id")) is not None},
    }


def ours(tokenizer, roles):
    """A role that `transformers` leaves open may be filled here, so only the given `roles` are compared."""
    single = Template(tokenizer, pair=False)
    pair = Template(tokenizer, pair=True)
    encoded = tokenizer.encode(TEXTS)
    if "[unused0]" in tokenizer.specials.values():  # Then the last text has a control token too.
        tokenizer = tokenizer.parsing_control_tokens(True)
        encoded = tokenizer.encode(TEXTS)
    ids = [single(each).ids for each in encoded + tokenizer.parsing_control_tokens(True).encode([CONTROL])]
    return {
        "ids": ids,
        "pair": pair(*pair.truncate(tokenizer.encode(PAIR), 19))[:2],
        "decoded": [tokenizer.decode(each) for each in ids[:3]],
        "roles": {role: tokenizer.find(role) for role in roles},
    }


def assert_as_in_transformers(folder):
    expected = theirs(folder)
    tokenizer = load_tokenizer(str(folder))
    assert ours(tokenizer, expected["roles"]) == expected

    saved = folder.with_name("saved")
    tokenizer.save(saved)
    stored = load_stored_tokenizer(str(saved))
    shutil.copy(folder / "config.json", saved)
    for each in (stored, load_tokenizer(str(saved))):
        assert ours(each, expected["roles"]) == expected
        assert each.fingerprint == tokenizer.fingerprint
    exported = theirs(saved)
    assert exported["roles"].items() >= expected["roles"].items()
    assert exported | {"roles": expected["roles"]} == expected
    return expected


@pytest.mark.parametrize(
    ("model_type", "with_json"),
    [(each, False) for each in TYPES] + [(each, True) for each in TYPES + ONLY_WITH_JSON],
)
def test_each_type_has_the_ids_and_roles_of_transformers(tmp_path, model_type, with_json):
    assert_as_in_transformers(write_folder(tmp_path / "in", model_type, with_json=with_json))


@pytest.mark.system
@pytest.mark.parametrize(("model_type", "stated", "with_json"), CASES, ids=str)
def test_each_key_that_changes_a_result_is_honoured(tmp_path, model_type, stated, with_json):
    expected = assert_as_in_transformers(
        write_folder(tmp_path / "in", model_type, with_json=with_json, **stated)
    )
    assert expected != theirs(write_folder(tmp_path / "default", model_type, with_json=with_json))


def test_an_export_that_autotokenizer_would_read_otherwise_says_so(tmp_path, caplog):
    for model_type, is_same in (("qwen2", True), ("gpt2", False)):
        tokenizer = load_tokenizer(str(write_folder(tmp_path / model_type, model_type)))
        tokenizer.save(tmp_path / "out")
        (tmp_path / "out/config.json").write_text('{"model_type": "qwen2"}')
        warn_if_overruled(tokenizer.backend, model_type="qwen2")
        expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(CORPUS).input_ids
        assert (tokenizer.encode(CORPUS) == expected) == is_same
        assert ("PreTrainedTokenizerFast" in caplog.text) != is_same
        assert load_tokenizer(str(tmp_path / "out")).fingerprint == tokenizer.fingerprint


def test_a_tokenizer_json_decides_the_start_token_and_the_side_of_truncation(tmp_path):
    folder = write_folder(tmp_path / "in", "llama", with_json=True, **keys(add_bos_token=True))
    truncation = {"direction": "Left", "max_length": 7, "strategy": "LongestFirst", "stride": 0}
    assert_as_in_transformers(change_json(folder, truncation=truncation))


def test_llama_2s_released_steps_are_replaced_as_in_transformers(tmp_path):
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    normalizer = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    folder = write_folder(tmp_path / "in", "llama", with_json=True)
    assert_as_in_transformers(change_json(folder, normalizer=normalizer, pre_tokenizer=None))


def test_a_step_that_the_maker_put_in_is_kept_and_a_key_against_it_refused(tmp_path):
    folder = write_folder(tmp_path / "in", "gpt2", with_json=True)
    usual = json.loads((folder / "tokenizer.json").read_text())["pre_tokenizer"]
    digits = {"type": "Digits", "individual_digits": True}
    change_json(folder, pre_tokenizer={"type": "Sequence", "pretokenizers": [digits, usual]})
    as_written = transformers.PreTrainedTokenizerFast.from_pretrained(folder)(CORPUS).input_ids
    assert load_tokenizer(str(folder)).encode(CORPUS) == as_written
    assert transformers.AutoTokenizer.from_pretrained(folder)(CORPUS).input_ids != as_written
    (folder / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    with pytest.raises(ml.InputError, match=r"add_prefix_space in tokenizer_config\.json contradicts"):
        load_tokenizer(str(folder))


@pytest.mark.system
def test_mistrals_pattern_for_words_is_fixed_if_the_folder_asks(tmp_path):
    folder = write_folder(tmp_path / "in", "qwen2", with_json=True, **keys(fix_mistral_regex=True))
    (folder / "config.json").write_text('{"model_type": "mistral", "transformers_version": "4.43.0"}')
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    more = ["'T", *(f"unused{number}" for number in range(100_000))]
    model["vocab"] |= {token: len(model["vocab"]) + number for number, token in enumerate(more)}
    change_json(folder, model=model | {"merges": [*model["merges"], ["'", "T"]]})
    text = "'The dog's'"
    fixed = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert load_tokenizer(str(folder)).encode([text]) == [fixed]
    (folder / "tokenizer_config.json").write_text("{}")
    assert load_tokenizer(str(folder)).encode([text]) != [fixed]


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class, BertJapaneseTokenizer, is not"),
        ({"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}, "auto_map in"),
        ({"init_inputs": [False]}, "init_inputs in"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}, "fast_tokenizer_files in"),
        ({"do_lower_case": "no"}, "do_lower_case in .* must be true or false"),
        ({"truncation_side": "middle"}, "truncation_side in"),
        ({"model_max_length": "long"}, "model_max_length in"),
        ({"added_tokens_decoder": ["[E1]"]}, "added_tokens_decoder in"),
        ({"additional_special_tokens": [7]}, "additional_special_tokens in"),
        ({"cls_token": None}, "puts its cls_token around texts"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, stated, message):
    with pytest.raises(ml.InputError, match=message):
        load_tokenizer(str(write_folder(tmp_path / "in", "bert", keys=stated)))


def test_random_merges_are_refused(tmp_path):
    folder = write_folder(tmp_path / "in", "modernbert", with_json=True)
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    with pytest.raises(ml.InputError, match=r"model\.dropout"):
        load_tokenizer(str(change_json(folder, model=model | {"dropout": 0.1})))


@pytest.mark.parametrize("model_type", ["bert", "bart", "albert", "xlm-roberta", "t5", "qwen2", "gemma2"])
def test_control_tokens_are_text_and_markers_are_whole(tmp_path, model_type):
    template = "{% for message in messages %}<turn>{{ message.content }}{% endfor %}"
    stated = {"additional_special_tokens": ["[E1]", "<turn>"], "chat_template": template}
    folder = write_folder(tmp_path / "in", model_type, with_json=True, keys=stated)
    load_tokenizer(str(folder)).save(tmp_path / "out")
    for tokenizer in (load_tokenizer(str(folder)), load_stored_tokenizer(str(tmp_path / "out"))):
        control = {*tokenizer.specials.values(), "<turn>"}
        text = " ".join([*control, "[E1]"])
        for ids in (tokenizer.encode([text])[0], tokenizer.encode_with_offsets(text)[0]):
            assert control & set(map(tokenizer.spell, ids)) <= {tokenizer.specials["unk"]}
            assert ids[-1] == tokenizer.ids["[E1]"]
        [marked] = tokenizer.encode(["the [E1] cat"])
        assert tokenizer.decode([*marked, tokenizer.ids["<turn>"]]).split() == ["the", "[E1]", "cat"]


def test_split_special_tokens_makes_text_of_markers_too(tmp_path):
    folder = write_folder(
        tmp_path / "in", "bert", **keys(split_special_tokens=True, extra_special_tokens=MARKERS)
    )
    load_tokenizer(str(folder)).save(tmp_path / "out")
    for each in (folder, tmp_path / "out"):
        expected = transformers.AutoTokenizer.from_pretrained(each)(TEXTS[3], add_special_tokens=False)
        assert load_tokenizer(str(each)).encode(TEXTS[3:]) == [expected.input_ids]
        assert "[E1]" not in expected.tokens()


@pytest.mark.parametrize("with_json", [False, True])
def test_a_special_token_that_the_model_has_no_embedding_for_is_left_out(tmp_path, with_json):
    folder = write_folder(tmp_path / "in", "bart", with_json=with_json, **keys(image_token="<image>"))
    size = len(transformers.AutoTokenizer.from_pretrained(folder)) - 1
    (folder / "config.json").write_text(json.dumps({"model_type": "bart", "vocab_size": size}))
    tokenizer = load_tokenizer(str(folder))
    assert tokenizer.size == size
    assert tokenizer.decode(tokenizer.encode(["a <image>"])[0]) == "a <image>"


def test_qwen_has_no_start_token_though_its_config_has_an_id_for_one(tmp_path):
    folder = write_folder(tmp_path / "in", "qwen3", config={"model_type": "qwen3", "bos_token_id": 0})
    load_tokenizer(str(folder)).save(tmp_path / "out")
    assert [load_tokenizer(str(each)).find("bos") for each in (folder, tmp_path / "out")] == [None, None]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").bos_token is None


def test_gemmas_html_tags_get_no_roles_and_its_store_is_a_language_models(tmp_path, cli):
    folder = write_folder(tmp_path / "in", "gemma2", with_json=True, **listed("<s>", normalized=False))
    assert_as_in_transformers(folder)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").cls_token is None
    (file := tmp_path / "text.txt").write_text(CORPUS[0])
    assert cli("data", "prepare", file, "--tokenizer", folder, "--out", tmp_path / "store")[0] == 0
    assert json.loads((tmp_path / "store/store.json").read_text())["kind"] == "verbatim"


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_keeps_its_user_defined_symbols(tmp_path, kind):
    file = tmp_path / "pieces.model"
    file.write_bytes(
        train_sentencepiece(model_type=kind, user_defined_symbols=["<sym>", "<sym>2", "he", "(+"])
    )
    texts = [*CORPUS[:2], "<sym>", "the <sym> cat<sym>2dog<sym><sym>", "(+ the(+"]
    expected = sentencepiece.SentencePieceProcessor(str(file)).encode(texts)
    load_tokenizer(str(file)).save(tmp_path / "out")
    assert load_tokenizer(str(file)).encode(texts) == expected
    saved = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    assert saved(texts, add_special_tokens=False).input_ids == expected


def as_before_format_3(folder):
    """What the earlier versions saved: the roles, and nothing on control tokens."""
    file = folder / "tokenizer_config.json"
    stated = json.loads(file.read_text())
    file.write_text(json.dumps({key: stated[key] for key in stated if key.endswith(("_token", "_class"))}))


def stored_ids(file, tokenizer, cache):
    store = Corpus([str(file)], DataConfig(verbatim=True), cache=cache).store(tokenizer)
    return store.read("tokens", 0, store.tokens).tolist()


@pytest.mark.parametrize("separator", ["\n", " "])
def test_running_text_has_the_ids_of_the_whole_text_but_in_an_earlier_run(tmp_path, separator):
    folder = write_folder(tmp_path / "in", "mistral")
    text = separator.join([CORPUS[0]] * 1200)
    (file := tmp_path / "text.txt").write_text(text)
    expected = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(text)
    tokenizer = load_tokenizer(str(folder))
    assert stored_ids(file, tokenizer, tmp_path)[: len(expected)] == expected
    tokenizer.save(tmp_path / "run")
    as_before_format_3(tmp_path / "run")
    earlier = stored_ids(file, load_stored_tokenizer(str(tmp_path / "run")), tmp_path)
    assert len(earlier) > len(stored_ids(file, tokenizer, tmp_path))


def marked_job(labelled, tmp_path, settings=None, **options):
    folder = tmp_path / "in"
    if not folder.exists():
        write_folder(folder, "bert", **keys(extra_special_tokens=MARKERS))
    records = [{"text": "[E1] cat [SEP] [SEP] [MASK]", "label": label} for label in "ab"]
    data = write_lines(tmp_path / "data.jsonl", records)
    config = tiny_config(labelled, "classify", {"data.tokenizer": folder} | (settings or {}), data=data)
    return task_job(config.override({"eval.data": ()}), **options)


def first_tokens(job):
    return " ".join(map(job.tokenizer.spell, only_row(job.train.dataset.examples, 0).token_ids()))


def test_control_tokens_in_data_are_counted_and_a_setting_reads_them(labelled, tmp_path, caplog):
    caplog.set_level(logging.WARNING)
    as_text = marked_job(labelled, tmp_path)
    assert first_tokens(as_text) == "[CLS] [E1] cat [ sep ] [ sep ] [ [UNK] ] [SEP]"
    assert "6 in all, with 4 of [SEP], 2 of [MASK]" in caplog.text
    caplog.clear()
    parsed = marked_job(labelled, tmp_path, {"data.parse_control_tokens": True})
    assert first_tokens(parsed) == "[CLS] [E1] cat [SEP] [SEP] [MASK] [SEP]"
    assert "control tokens" not in caplog.text
    parsed.tokenizer.save(tmp_path / "export")
    assert first_tokens(
        marked_job(labelled, tmp_path, {"data.tokenizer": tmp_path / "export"})
    ) == first_tokens(parsed)


def test_an_earlier_run_goes_on_with_its_markers_in_pieces(labelled, tmp_path):
    marked_job(labelled, tmp_path).tokenizer.save(tmp_path / "run/tokenizer")
    as_before_format_3(tmp_path / "run/tokenizer")
    resumed = marked_job(
        labelled, tmp_path, run_tokenizer=RunDirectory(tmp_path / "run").tokenizer, resuming=True
    )
    assert first_tokens(resumed).startswith("[CLS] [ e ##1 ] cat")


def test_an_earlier_export_keeps_its_markers_in_pieces_and_a_converted_model_does_not(labelled, tmp_path):
    marked_job(labelled, tmp_path).tokenizer.save(export := tmp_path / "export")
    as_before_format_3(export)
    for stated, start in [({"meshloom": {"recipe": "classify"}}, "[ e ##1 ] cat"), ({}, "[E1] cat")]:
        (export / "config.json").write_text(json.dumps({"model_type": "bert"} | stated))
        assert start in first_tokens(marked_job(labelled, tmp_path, {"data.tokenizer": export}))


def test_a_store_is_used_as_it_was_prepared(tmp_path, caplog):
    tokenizer = load_tokenizer(
        str(write_folder(tmp_path / "in", "bert", **keys(extra_special_tokens=MARKERS)))
    )
    tokenizer.save(tmp_path / "earlier")
    as_before_format_3(tmp_path / "earlier")
    (file := tmp_path / "text.txt").write_text("[E1] cat [SEP]")
    files = Files([str(file)], DataConfig(verbatim=True), cache=tmp_path)
    files.prepare(load_stored_tokenizer(str(tmp_path / "earlier")), tmp_path / "old")
    files.prepare(tokenizer, tmp_path / "new")
    assert "1 of [SEP]" in caplog.text
    assert tokenizer.ids["[E1]"] in stored_ids(tmp_path / "new", tokenizer, tmp_path)
    assert tokenizer.ids["[E1]"] not in stored_ids(tmp_path / "old", tokenizer, tmp_path)
    assert "as an earlier version prepared it" in caplog.text
    with pytest.raises(ml.InputError, match=r"prepared with data\.parse_control_tokens=false"):
        stored_ids(tmp_path / "new", tokenizer.parsing_control_tokens(True), tmp_path)


@pytest.mark.exhaustive
def test_a_classifier_and_its_export_truncate_as_the_tokenizer_says(tmp_path):
    model = make("Bert", "ForSequenceClassification", tmp_path / "in", labels=["a", "b"])
    file = tmp_path / "in/tokenizer_config.json"
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"model_max_length": 9, "truncation_side": "left"})
    )
    text = " ".join(f"w{number}" for number in range(20))
    data = write_lines(tmp_path / "data.jsonl", [{"text": text}])
    ml.export(tmp_path / "in", tmp_path / "out")
    for folder in (tmp_path / "in", tmp_path / "out"):
        inputs = transformers.AutoTokenizer.from_pretrained(folder)(
            text, truncation=True, return_tensors="pt"
        )
        assert inputs.input_ids.shape == (1, 9)
        with torch.no_grad():
            expected = model(**inputs).logits.softmax(-1).max().item()
        assert ml.predict(folder, data, devices=1)[0]["score"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.system
@pytest.mark.parametrize(
    ("model", "table", "score"),
    [("added_special_tokens", "markers.jsonl", 0.9688), ("keep_accents", "accents.jsonl", 0.8190)],
)
def test_the_models_that_were_scored_wrongly(shared, model, table, score):
    faults = shared.parent / "faults"
    first, *_ = ml.predict(faults / "models" / model, faults / "tables" / table, devices=1)
    assert first["score"] == pytest.approx(score, abs=5e-5)


@pytest.mark.parametrize("verbatim", [False, True])
def test_pretraining_says_when_a_byte_level_tokenizer_would_join_lines(labelled, tmp_path, caplog, verbatim):
    settings = {"data.tokenizer": write_folder(tmp_path / "in", "roberta"), "data.verbatim": verbatim}
    task_job(ml.recipes.bert_pretrain(size="modernbert-tiny", data=labelled / "text.txt", set=settings))
    assert ("add --set data.verbatim=true" in caplog.text) != verbatim
