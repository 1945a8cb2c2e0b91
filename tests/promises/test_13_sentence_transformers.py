"""Promise 13: each key of sentence-transformers' files that changes a result is honoured, or refused."""

import json
import shutil

import numpy as np
import pytest
from helpers import VOCAB
from labelled import encoder_in, text, tiny_config

import meshloom as ml
from meshloom.mesh.layout import OneDevice
from meshloom.retrieve import build
from meshloom.retrieve.encoder import Encoder
from meshloom.retrieve.index import Index
from meshloom.retrieve.retriever import Retriever

MODEL = "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"
POOLING = "1_Pooling/config.json"
TEXTS = [text(n, 14).upper() if n % 2 else text(n, 14) for n in range(1, 12)]


def modules(*kinds, library="sentence_transformers.models"):
    return [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"{library}.{kind}"}
        for n, kind in enumerate(kinds)
    ]


NORMALIZED = {"modules.json": modules("Transformer", "Pooling", "Normalize")}
DENSE = {"modules.json": modules("Transformer", "Pooling", "Dense")}


def folder_with(labelled, tmp_path, changes):
    """Its tokenizer is cased, so that do_lower_case shows."""
    folder = shutil.copytree(encoder_in(labelled), tmp_path / "encoder")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["normalizer"]["lowercase"] = False
    files = {
        "modules.json": modules("Transformer", "Pooling"),
        POOLING: {"word_embedding_dimension": 16},
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text()),
    }
    files["tokenizer_config.json"]["do_lower_case"] = False
    for name, content in changes.items():
        files[name] = files.get(name, {}) | content if isinstance(content, dict) else content
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def theirs(folder):
    return pytest.importorskip("sentence_transformers").SentenceTransformer(str(folder), device="cpu")


def ours(folder, role, tmp_path):
    return Encoder(str(folder), role, {}, layout=OneDevice(), cache=tmp_path)


def assert_same_similarities(folder, tmp_path, *, by_role=True):
    model = theirs(folder)
    questions = model.encode_query(TEXTS) if by_role else model.encode(TEXTS)
    passages = model.encode_document(TEXTS) if by_role else model.encode(TEXTS)
    expected = model.similarity(questions, passages).numpy()
    if model.similarity_fn_name == "euclidean":  # Between vectors of length 1, it ranks as this does.
        expected = 1 - expected**2 / 2
    actual = (
        ours(folder, "question", tmp_path).alone(TEXTS) @ ours(folder, "passage", tmp_path).alone(TEXTS).T
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)


HONOURED = {
    "cosine unless stated": {},
    "dot": {MODEL: {"similarity_fn_name": "dot"}},
    "dot, normalised": {MODEL: {"similarity_fn_name": "dot"}} | NORMALIZED,
    "euclidean, normalised": {MODEL: {"similarity_fn_name": "euclidean"}} | NORMALIZED,
    "truncate_dim": {MODEL: {"truncate_dim": 5}} | NORMALIZED,
    "truncate_dim, dot": {MODEL: {"truncate_dim": 5, "similarity_fn_name": "dot"}},
    "prompts": {MODEL: {"prompts": {"query": "w1 ", "passage": "w9 ", "document": "w2 w3 "}}},
    "a default for questions": {MODEL: {"prompts": {"query": "w1 "}, "default_prompt_name": "query"}},
    "max_seq_length": {TRANSFORMER: {"max_seq_length": 8}},
    "an older file": {"sentence_distilbert_config.json": {"max_seq_length": 8}},
    "model_max_length": {"tokenizer_config.json": {"model_max_length": 8}},
    "lengths by role": {TRANSFORMER: {"query_length": 8, "document_length": 10}},
    "do_lower_case": {TRANSFORMER: {"do_lower_case": True}},
    "cls": {POOLING: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}},
    "max": {POOLING: {"pooling_mode": "max"}},
    "include_prompt without one": {POOLING: {"include_prompt": False}},
    "include_prompt": {MODEL: {"prompts": {"query": "w1 "}}, POOLING: {"include_prompt": False}},
    "lasttoken": {POOLING: {"pooling_mode_lasttoken": True}},
    "dropout": {"modules.json": modules("Transformer", "Pooling", "Dropout"), "2_Dropout/config.json": {}},
}
EVERYTHING = {
    MODEL: {"truncate_dim": 5, "prompts": {"search": "w1 w2 ", "query": ""}, "default_prompt_name": "search"},
    "tokenizer_config.json": {"model_max_length": 9},
    TRANSFORMER: {"do_lower_case": True},
    POOLING: {"pooling_mode": "max"},
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", HONOURED)
def test_inner_products_are_the_models_similarities(labelled, tmp_path, case):
    assert_same_similarities(folder_with(labelled, tmp_path, HONOURED[case]), tmp_path)


@pytest.mark.system
def test_the_default_prompt_and_cosine_hold_in_a_model_and_in_its_export(labelled, tmp_path):
    folder = folder_with(labelled, tmp_path, EVERYTHING | NORMALIZED)
    assert_same_similarities(folder, tmp_path, by_role=False)
    ml.export(folder, tmp_path / "out")
    np.testing.assert_array_equal(theirs(tmp_path / "out").encode(TEXTS), theirs(folder).encode(TEXTS))


@pytest.mark.exhaustive
def test_a_folder_that_the_library_saves_is_read_and_a_dense_layer_is_exported(labelled, tmp_path, caplog):
    # Without do_lower_case, which the library itself loses when it saves a cased BERT and loads it again.
    model = theirs(folder_with(labelled, tmp_path, EVERYTHING | NORMALIZED | {TRANSFORMER: {}}))
    model.save(str(tmp_path / "saved"), create_model_card=False)
    assert_same_similarities(tmp_path / "saved", tmp_path, by_role=False)
    model.append(pytest.importorskip("sentence_transformers.base.modules").Dense(16, 7))
    model.save(str(tmp_path / "dense"), create_model_card=False)
    ml.export(tmp_path / "dense", tmp_path / "out")
    np.testing.assert_array_equal(theirs(tmp_path / "out").encode(TEXTS), model.encode(TEXTS))
    (tmp_path / "dense/3_Dense/model.safetensors").unlink()
    ml.export(tmp_path / "dense", tmp_path / "without")
    assert "cannot keep its Dense module" in caplog.text
    assert not (tmp_path / "without/modules.json").exists()


@pytest.mark.exhaustive
def test_a_run_keeps_the_files_after_its_first_model_is_gone(labelled, tmp_path):
    folder = folder_with(labelled, tmp_path, {POOLING: {"pooling_mode": "cls"}} | NORMALIZED)
    config = tiny_config(labelled, "classify", {"train.steps": 2}, init=folder, out=tmp_path / "run")
    ml.run(config, stop_after=1)
    shutil.rmtree(folder)
    ml.resume(config.out)
    ml.export(config.out, tmp_path / "encoder", encoder_only=True)
    for export in (tmp_path / "run/export", tmp_path / "encoder"):
        found = ours(export, "passage", tmp_path).config
        assert (found.pooling, found.normalize) == ("cls", True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({MODEL: {"similarity_fn_name": "manhattan"}} | NORMALIZED, "similarity_fn_name is 'manhattan'"),
        ({MODEL: {"similarity_fn_name": "euclidean"}}, "similarity_fn_name is 'euclidean'"),
        ({MODEL: {"similarity_fn_name": "dot", "truncate_dim": 4}} | NORMALIZED, "'dot' with truncate_dim"),
        ({MODEL: {"truncate_dim": "4"}}, "truncate_dim is '4'"),
        ({MODEL: {"model_type": "SparseEncoder"}}, "model_type is 'SparseEncoder'"),
        ({MODEL: {"default_prompt_name": "search"}}, "default_prompt_name is 'search'"),
        ({MODEL: {"prompts": {"query": 1}}}, "prompts must give a text"),
        ({POOLING: {"pooling_mode": "median"}}, "pooling_mode is 'median'"),
        (DENSE | {"2_Dense/config.json": {"out_features": 4, "use_residual": True}}, "use_residual is"),
        (DENSE | {"2_Dense/config.json": {"activation_function": "mine.Tanh"}}, "activation_function is"),
        ({TRANSFORMER: {"tokenizer_args": {"truncation_side": "left"}}}, "tokenizer_args is"),
        ({TRANSFORMER: {"config_kwargs": {"num_hidden_layers": 1}}}, "config_kwargs is"),
        ({TRANSFORMER: {"processing_kwargs": {"text": {"max_length": 8}}}}, "processing_kwargs is"),
        ({TRANSFORMER: {"transformer_task": "fill-mask"}}, "transformer_task is"),
        ({TRANSFORMER: {"module_output_name": "sentence_embedding"}}, "module_output_name is"),
        ({TRANSFORMER: {"query_expansion": {"length": 8}}}, "query_expansion is"),
        (
            {"2_Normalize/config.json": {"module_input_name": "token_embeddings"}} | NORMALIZED,
            "input_name is",
        ),
        ({"modules.json": modules("Transformer", "Pooling", "LayerNorm")}, "its LayerNorm module"),
        ({"modules.json": modules("Transformer", "Pooling", library="mine")}, "mine.Transformer module"),
        ({"modules.json": modules("Transformer", "Normalize", "Pooling")}, "then Pooling, and then"),
        ({"modules.json": [{"type": "Pooling", "path": "../other"}]}, "not a folder within the model's"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(labelled, tmp_path, changes, named):
    with pytest.raises(ml.InputError, match=named):
        ours(folder_with(labelled, tmp_path, changes), "question", tmp_path)


@pytest.mark.parametrize("has_json", [True, False])
def test_an_index_of_format_1_goes_on_as_it_began(labelled, tmp_path, monkeypatch, has_json):
    """It was begun without the default prompt and the cosine, which these flags stand in for."""
    monkeypatch.setattr(build, "BLOCK", 16)
    stated = {"prompts": {"search": "w1 "}, "default_prompt_name": "search"}
    options = {"encoder": folder_with(labelled, tmp_path, {MODEL: stated}), "devices": 1}
    options |= {"passages": labelled / "passages.jsonl", "out": tmp_path / "index"}
    if not has_json:
        (options["encoder"] / "tokenizer.json").unlink()
        (options["encoder"] / "vocab.txt").write_text("\n".join(VOCAB))
    ml.index(**options, length=8, normalize=False, passage_prefix="", question_prefix="")
    whole = (tmp_path / "index/vectors.f32").read_bytes()
    record = json.loads((tmp_path / "index/index.json").read_text())
    (tmp_path / "index/index.json").write_text(json.dumps(record | {"format": 1, "embedded": 16}))
    stated |= {"truncate_dim": 4, "similarity_fn_name": "manhattan"}
    (options["encoder"] / MODEL).write_text(json.dumps(stated))
    once_ignored = {"do_lower_case": False, "strip_accents": True, "truncation_side": "left"}
    (options["encoder"] / "tokenizer_config.json").write_text(json.dumps(once_ignored))
    for _ in range(2):
        ml.index(**options)
    assert (tmp_path / "index/vectors.f32").read_bytes() == whole
    index = Index.open(str(tmp_path / "index"))
    retriever = Retriever(index, encoder=None, probes=None, layout=OneDevice(), cache=tmp_path)
    scores = index.vectors @ index.vectors[3]
    np.testing.assert_allclose(retriever([index[3].text], 1).scores[0], scores.max(), rtol=1e-4)
