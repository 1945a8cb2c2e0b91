"""`meshloom report`, and its page as a browser sees it."""

import html.parser
import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from helpers import losses
from labelled import tiny_config

import meshloom as ml
from meshloom.reporting.charts import downsample
from meshloom.reporting.devices import devices_of
from meshloom.reporting.history import Curve, History

HOSTILE = "</pre><script>document.title='taken'</script><img src=x onerror=alert(1)> $\\frac$ {{ 7 * 7 }}"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.links = []
        self.text = ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def runs(labelled, tmp_path_factory):
    """One that was resumed on another mesh, and a copy from before that. A label and a name are markup."""
    folder = tmp_path_factory.mktemp("report")
    rows = [{"text": f"w{n} w{n % 7}", "label": ["no", HOSTILE][n % 2]} for n in range(26)]
    (data := folder / "data.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    settings = {"train.steps": 6, "eval.every": 2, "model.layers": 1, "execution.packing": False}
    moved = folder / "moved"
    paused = folder / "<b>paused\u202e"
    ml.run(tiny_config(labelled, "classify", settings, data=data, eval_data=data, out=moved), stop_after=3)
    shutil.copytree(moved, paused)
    ml.resume(moved, set={"execution.mesh": "fsdp=2", "optimizer.lr": 0.002})
    return moved, paused


def test_the_curves_are_the_logs(runs):
    history = History.read(str(runs[0]))
    np.testing.assert_array_equal(history.curves["Loss"], [range(1, 7), losses(runs[0])])
    assert history.curves["eval: accuracy"].steps.tolist() == [2, 4, 6]
    assert history.resumes == {3: "fsdp=2"}


def test_the_page_is_whole_in_itself_and_text_stays_text(runs, cli, tmp_path):
    status, out, _ = cli("report", *runs, "--out", tmp_path / "page.html", "--json")
    assert (status, json.loads(out)) == (0, {"out": str(tmp_path / "page.html")})
    source = (tmp_path / "page.html").read_text()
    page = Page(source)
    assert not {"script", "img", "link"} & set(page.tags)
    assert all(link.startswith("#") for link in page.links)
    assert f"target:     {HOSTILE}" in page.text
    assert "<b>paused\\u202e" in page.text
    for words in ("Learning rate", "Gradient norm", "Tokens per second", "data=1 → fsdp=2", "Device 1"):
        assert words in page.text
    differing = Page(source.partition('id="differing"')[2].partition("</table>")[0]).text
    assert ("optimizer.lr" in differing, "train.batch" in differing) == (True, False)


def test_a_run_that_is_being_written_or_has_only_begun_gets_a_page(runs, tmp_path):
    run = shutil.copytree(runs[1], tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"step": 4, "loss": null}\n{"step": 5, "lo')
    assert History.read(str(run)).last_step == 4
    assert "<svg" in ml.report(run).read_text()
    for log in (*run.glob("*.jsonl"), run / "status.json"):
        log.unlink()
    assert "No step has been logged" in (ml.report(run)).read_text()


def test_segments_of_an_object_store_read_as_one_log(runs, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").unlink()
    for first in (1, 4):
        (run / f"metrics-{first:010}.jsonl").write_text("".join(lines[first - 1 : first + 2]))
    np.testing.assert_array_equal(History.read(str(run)).curves["Loss"].values, losses(runs[0]))


def test_what_is_no_run_or_no_page_is_refused(runs, cli, tmp_path):
    assert cli("report", tmp_path)[0] == 2
    status, _, error = cli("report", runs[0], "--out", runs[0] / "metrics.jsonl")
    assert (status, "not a page" in error, len(losses(runs[0]))) == (2, True, 6)


def test_a_long_curve_keeps_its_means_and_its_gaps():
    values = np.arange(6000.0)
    values[10:20] = np.nan
    values[20] = np.nan
    np.testing.assert_allclose(downsample(Curve(np.arange(6000.0), values)).values[:3], [4.5, np.nan, 25])


def test_the_picture_of_the_devices_is_how_jax_splits_the_arrays():
    layout = ml.Layout("data=2,fsdp=2,tensor=2")
    devices, count = devices_of(layout.mesh, None, is_own=False)
    assert count == 8
    for dim in ("batch", "mlp"):
        held = layout.sharding([dim]).devices_indices_map((8,))
        parts = [next(part for part in device.parts if part.dim == dim) for device in devices]
        expected = [held[device][0] for device in layout.device_mesh.devices.ravel()]
        assert [slice(8 * x.number // x.of, 8 * (x.number + 1) // x.of) for x in parts] == expected


@pytest.mark.system
def test_a_browser_draws_the_page_and_runs_nothing_from_the_data(runs, tmp_path):
    from matplotlib.image import imread

    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = [
        "--headless",
        "--no-first-run",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=1300,1200",
    ]
    flags += [f"--disable-{name}" for name in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    page = ml.report(runs, out=tmp_path / "page.html")
    picture = tmp_path / "page.png"
    command = [browser, *flags, "--dump-dom", f"--screenshot={picture}", page.as_uri()]
    seen = Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout)
    assert not {"script", "img"} & set(seen.tags)
    assert (HOSTILE in seen.text, seen.tags.count("svg") >= 6) == (True, True)
    below_the_table = imread(picture)[500:, :, :3]
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):  # Each run's curves.
        assert (np.abs(255 * below_the_table - colour).max(axis=-1) < 12).sum() > 300
