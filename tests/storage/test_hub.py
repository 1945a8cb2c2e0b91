"""Files of a model on the hub, against a mock of it on loopback."""

import http.server
import json
import threading
import zlib

import numpy as np
import pytest
from huggingface_hub import constants, hf_hub_url
from labelled import encoder_in, tiny_config

import meshloom as ml
from meshloom import InputError
from meshloom.jobs.pretrained import open_pretrained
from meshloom.jobs.task_job import TaskJob
from meshloom.mesh.layout import OneDevice
from meshloom.pretrained.tensors import read_safetensors
from meshloom.retrieve.index import Index
from meshloom.retrieve.retriever import Retriever
from meshloom.storage.hub import look_up, model_file

MODEL = "someone/model"
COMMIT = "a" * 40
LATER = "1" * 40
FILES = {"config.json": b"{}", "vocab.txt": b"a\n"}


class Hub(http.server.BaseHTTPRequestHandler):
    """It serves one model. As a mirror, it leaves out the headers that say what is missing."""

    def do_HEAD(self):
        self.answer(self.server.head_failure)

    def do_GET(self):
        content = self.answer(self.server.get_failure)
        self.wfile.write(content[:1] if self.path.endswith(self.server.cut) else content)

    def answer(self, failure):
        model, _, rest = self.path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        commit = self.server.refs.get(revision, revision)
        files = self.server.commits.get(commit)
        content = b""
        if failure:
            status = failure
            headers = {}
        elif model != MODEL:
            status = 401
            headers = {"X-Error-Code": "RepoNotFound"}
        elif self.server.gate and name != "README.md":
            status = self.server.gate
            headers = {"X-Error-Code": "GatedRepo"}
        elif files is None:
            status = 404
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif name in files:
            status = 200
            headers = {"X-Repo-Commit": commit, "ETag": str(zlib.crc32(files[name]))}
            content = files[name]
        else:
            status = 404
            headers = (
                {} if self.server.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        self.send_response(status)
        for header in (*headers.items(), ("Content-Length", len(content))):
            self.send_header(*header)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@pytest.fixture(params=["hub", "mirror"])
def hub(request, tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.is_mirror = request.param == "mirror"
        server.head_failure = None
        server.get_failure = None
        server.gate = None
        server.cut = ()
        server.refs = {"main": COMMIT}
        server.commits = {COMMIT: dict(FILES)}
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)  # Between the client's retries.
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert hf_hub_url(MODEL, "a").startswith(endpoint)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def disconnect(hub):
    hub.shutdown()
    hub.server_close()


def test_a_file_is_downloaded_and_a_missing_one_is_none(hub, caplog):
    assert model_file(MODEL, "tokenizer.json") is None
    assert model_file(MODEL, "config.json").read_bytes() == b"{}"
    assert "out of reach" not in caplog.text


def test_offline_a_cached_model_lacks_a_file_that_was_never_asked_for(hub, monkeypatch, caplog):
    config = model_file(MODEL, "config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert model_file(MODEL, "config.json") == config
    assert model_file(MODEL, "generation_config.json") is None
    assert "out of reach" not in caplog.text
    with pytest.raises(InputError, match="someone/else: not a local folder, and the hub did not supply it"):
        model_file("someone/else", "config.json")


def test_a_mistyped_folder_gets_the_nearest(hub, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/book").mkdir(parents=True)
    with pytest.raises(InputError, match=r"runs/bok: .*HF_TOKEN. Or did you mean the folder runs/book\?"):
        model_file("runs/bok", "config.json")
    with pytest.raises(InputError, match=r"HF_TOKEN\.$"):
        model_file("runs/film", "config.json")


def test_without_a_connection_a_cached_model_lacks_the_file_with_a_notice(hub, caplog):
    config = model_file(MODEL, "config.json")
    disconnect(hub)
    assert model_file(MODEL, "config.json") == config
    assert model_file(MODEL, "modules.json") is None
    assert "the hub is out of reach, so it is taken to have no modules.json" in caplog.text


def test_an_unknown_model_or_no_connection_is_an_error(hub):
    with pytest.raises(InputError, match=r"someone/else: .*RepositoryNotFoundError.*Check the name"):
        model_file("someone/else", "config.json")
    disconnect(hub)
    with pytest.raises(InputError, match=r"someone/model: .*the connection"):
        model_file(MODEL, "config.json")


def test_a_download_that_fails_is_not_taken_for_a_missing_file(hub):
    model_file(MODEL, "config.json")
    hub.get_failure = 403
    with pytest.raises(InputError, match="the hub did not supply it"):
        model_file(MODEL, "vocab.txt")


def test_a_cached_model_still_loads_when_its_token_has_expired(hub):
    model_file(MODEL, "vocab.txt")
    hub.head_failure = 401
    assert model_file(MODEL, "tokenizer.json") is None
    assert model_file(MODEL, "vocab.txt").read_bytes() == b"a\n"


def test_missing_weights_may_be_undownloaded_only_if_the_hub_is_out_of_reach(hub, tmp_path, monkeypatch):
    model_file(MODEL, "config.json")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(InputError, match=r"has no model\.safetensors.*may never have been downloaded"):
            read_safetensors(MODEL, cache=tmp_path)
    with pytest.raises(InputError, match=r"has no model\.safetensors.*save_pretrained\.$"):
        read_safetensors(MODEL, cache=tmp_path)


only_the_hub = pytest.mark.parametrize("hub", ["hub"], indirect=True)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@only_the_hub
def test_a_revision_is_a_tag_or_a_commit_and_a_step_is_a_runs(hub, labelled):
    hub.commits[LATER] = files_of(encoder_in(labelled))
    hub.refs["v1.0"] = LATER
    assert look_up(MODEL, "config.json").commit == COMMIT
    assert open_pretrained(f"{MODEL}@v1.0").commit == open_pretrained(f"{MODEL}@{LATER}").commit == LATER
    for name, message in {
        f"{MODEL}@v2": "the hub has no revision v2",
        f"{MODEL}@best": "is not a run",
        f"{MODEL}@123": "is not a run",
        f"{MODEL}@../x": "no such file or folder",
        f"{encoder_in(labelled)}@main": "only a model on the hub has revisions",
    }.items():
        with pytest.raises(InputError, match=message):
            open_pretrained(name)


@only_the_hub
@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_says_so_unless_it_is_in_the_cache(hub, cli, tmp_path, status):
    hub.commits[COMMIT] |= {"README.md": b"Open to all.", "model.safetensors": b"weights"}
    hub.gate = status
    model_file(MODEL, "README.md")
    code, _, error = cli("export", MODEL, "--out", tmp_path / "out")
    assert (code, error.count("someone/model: the model is gated")) == (2, 1)
    assert "Check the name" not in error
    hub.gate = None
    weights = model_file(MODEL, "model.safetensors")
    hub.gate = status
    assert (model_file(MODEL, "model.safetensors"), model_file(MODEL, "modules.json")) == (weights, None)


@only_the_hub
def test_a_cut_download_gets_one_line_and_works_the_next_time(hub, labelled, cli, tmp_path, caplog):
    hub.commits[COMMIT] = files_of(encoder_in(labelled))
    hub.cut = ("model.safetensors",)
    code, _, error = cli("export", MODEL, "--out", tmp_path / "out")
    assert code == 2
    assert f"{MODEL}@{COMMIT}: the download of model.safetensors broke off" in error.splitlines()[-1]
    assert "Error while downloading" not in error + caplog.text
    hub.cut = ()
    assert cli("export", MODEL, "--out", tmp_path / "out")[0] == 0
    assert f"{MODEL}@{COMMIT}" in (tmp_path / "out/README.md").read_text()


@only_the_hub
def test_a_model_that_changes_while_it_is_open_is_read_at_one_commit(hub, labelled):
    hub.commits[COMMIT] = files_of(encoder_in(labelled))
    hub.commits[LATER] = {"chat_template.jinja": b"new"}
    model = open_pretrained(MODEL)
    hub.refs["main"] = LATER
    assert model.shapes == open_pretrained(str(encoder_in(labelled))).shapes
    assert "chat_template.jinja" not in model.kept_files


@only_the_hub
@pytest.mark.exhaustive
def test_an_index_stays_with_the_commit_of_its_encoder(hub, labelled, tmp_path):
    hub.commits = {COMMIT: files_of(encoder_in(labelled)), LATER: files_of(encoder_in(labelled, seed=1))}
    ml.index(labelled / "passages.jsonl", encoder=MODEL, out=tmp_path / "index", normalize=True, devices=1)
    hub.refs["main"] = LATER
    index = Index.open(str(tmp_path / "index"))
    retriever = Retriever(index, encoder=None, probes=None, layout=OneDevice(), cache=tmp_path)
    np.testing.assert_allclose(retriever([index[3].text], 1).scores[0], 1, rtol=1e-4)


@only_the_hub
@pytest.mark.parametrize(
    "on_purpose",
    [pytest.param(True, marks=pytest.mark.system), pytest.param(False, marks=pytest.mark.exhaustive)],
)
def test_a_run_stays_with_the_commit_that_it_started_from(hub, labelled, tmp_path, monkeypatch, on_purpose):
    hub.commits = {COMMIT: files_of(encoder_in(labelled)), LATER: files_of(encoder_in(labelled, seed=1))}
    config = tiny_config(labelled, "classify", {"train.steps": 2}, init=MODEL, out=tmp_path / "run")
    expected = ml.run(config.override({"out": tmp_path / "unbroken"}))

    def die(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as before_any_checkpoint:
        before_any_checkpoint.setattr(TaskJob, "trainer", die)
        with pytest.raises(KeyboardInterrupt):
            ml.run(config)
    hub.refs["main"] = LATER
    result = ml.resume(config.out) if on_purpose else ml.run(config)
    np.testing.assert_equal(result.metrics["loss"], expected.metrics["loss"])
    assert json.loads((result.out / "config.json").read_text())["init_commit"] == COMMIT
    assert json.loads((result.out / "export/meshloom_run.json").read_text())["init"] == f"{MODEL}@{COMMIT}"
    assert f'base_model: "{MODEL}"' in (result.out / "export/README.md").read_text()
