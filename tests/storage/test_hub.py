"""Files of a model on the hub, against a mock of it on loopback."""

import http.server
import threading

import pytest
from huggingface_hub import constants, hf_hub_url

from meshloom import InputError
from meshloom.pretrained.tensors import read_safetensors
from meshloom.storage.hub import model_file

MODEL = "someone/model"
COMMIT = "a" * 40
FILES = {"config.json": b"{}", "vocab.txt": b"a\n"}


class Hub(http.server.BaseHTTPRequestHandler):
    """It serves one model. As a mirror, it leaves out the headers that say what is missing."""

    def do_HEAD(self):
        self.answer(self.server.head_failure)

    def do_GET(self):
        self.wfile.write(self.answer(self.server.get_failure))

    def answer(self, failure):
        model, _, name = self.path[1:].partition("/resolve/main/")
        content = b""
        if failure:
            status = failure
            headers = {}
        elif model != MODEL:
            status = 401
            headers = {"X-Error-Code": "RepoNotFound"}
        elif name in FILES:
            status = 200
            headers = {"X-Repo-Commit": COMMIT, "ETag": name.encode().hex()}
            content = FILES[name]
        else:
            status = 404
            headers = (
                {} if self.server.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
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
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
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
