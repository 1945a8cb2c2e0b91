"""`meshloom status`, and what the report says of the same runs."""

import json
import re
import shutil
import subprocess
import sys
import tarfile
import uuid
from pathlib import Path

import pytest
from helpers import read_rows
from upath import UPath

from meshloom.reporting.history import History
from meshloom.reporting.overview import Overview
from meshloom.reporting.pace import seconds_left
from meshloom.rundir.expert_load import logged_load
from meshloom.rundir.lock import DiskLock

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOSTILE = "[bold red]x[/] :smile: \x1b[2J"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


@pytest.fixture
def runs(unbroken, tmp_path):
    """Without their checkpoints. In `early`, step 4 is the best and was exported."""
    folder = tmp_path / "runs"
    for name in ("early", "failed", "killed", "damaged"):
        shutil.copytree(unbroken, folder / name, ignore=shutil.ignore_patterns("checkpoints"))
    scores = [
        {"step": step, "dataset": "eval", "loss": x} for step, x in {0: 0.1, 2: 3.5, 4: 1.5, 7: 2.5}.items()
    ]
    write_rows(folder / "early/eval.jsonl", scores)
    edit(folder / "early/status.json", exported_step=4)
    edit(folder / "failed/status.json", status="failed", error=f"It broke: {HOSTILE}", exported_step=None)
    edit(folder / "failed/config.json", init=HOSTILE)
    edit(folder / "killed/status.json", status="running", step=2, steps=1000, exported_step=None)
    (folder / "damaged/config.json").write_text("{")
    (folder / "notes").mkdir()
    return folder


def overviews(cli, *folders):
    status, out, _ = cli("status", *folders, "--json")
    assert status == 0
    return {Path(run["run"]).name: run for run in json.loads(out)["runs"]}


def test_a_folder_of_runs_as_json(runs, cli):
    found = overviews(cli, runs)
    states = {name: run["state"] for name, run in found.items()}
    assert states == {"damaged": "damaged", "early": "finished", "failed": "failed", "killed": "killed"}
    assert found["early"] == {
        "run": str(runs / "early"),
        "state": "finished",
        "error": None,
        "step": 7,
        "steps": 7,
        "seconds_left": None,
        "loss": read_rows(runs / "early/metrics.jsonl")[-1]["loss"],
        "disk_bytes": sum(path.stat().st_size for path in (runs / "early").rglob("*") if path.is_file()),
        "best_by": "loss",
        "best": {"step": 4, "scores": {"eval": {"loss": 1.5}}},
        "last": {"step": 7, "scores": {"eval": {"loss": 2.5}}},
        "exported_step": 4,
        "settings": {"init": None},
    }
    assert "config.json:1: not valid JSON" in found["damaged"]["error"]


def test_the_table_keeps_text_as_text_and_a_pipe_gets_whole_lines(runs, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    out = cli("status", runs)[1]
    assert "\x1b" not in out
    shown = re.escape("[bold red]x[/] :smile: \\x1b[2J")
    for line in (
        "early +loss +1.5000 @4 +2.5000 @7 +4",
        f"failed +init={shown}",
        f"failed +It broke: {shown}",
    ):
        assert re.search(f"^{line}$", out, re.MULTILINE), out
    assert re.search("^killed +killed +7/1,000 ", out, re.MULTILINE)


def test_the_table_fits_a_terminal_and_cuts_no_figure(runs, cli, monkeypatch):
    for name, value in {"COLUMNS": "80", "TTY_COMPATIBLE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    edit(runs / "killed/status.json", step=1_234_567, steps=2_000_000)
    (runs / "killed").rename(runs / ("long-" * 20))
    out = re.sub(r"\x1b\[[\d;]*m", "", cli("status", runs)[1])
    assert max(map(len, out.splitlines())) <= 80
    assert ("1,234,567/2,000,000" in out, "finished" in out, "…" in out) == (True, True, False)


def test_a_run_is_running_only_while_it_holds_its_lock(runs, cli):
    run = runs / "killed"
    # Slow steps, and after a day's break a resume on quicker devices.
    rows = [{"step": n, "time": 60 * n if n <= 500 else 86_400 + 2 * n} for n in range(1, 521)]
    write_rows(run / "metrics.jsonl", rows)
    write_rows(run / "events.jsonl", [{"event": "start", "step": 0}, {"event": "resume", "step": 500}])
    lock = DiskLock(run)
    live = overviews(cli, run)["killed"]
    assert (live["state"], live["step"], live["seconds_left"]) == ("running", 520, 2 * 480)
    assert "16m00s" in cli("status", run)[1]
    assert History.read(str(run)).status.state == "running"
    lock.release()
    assert overviews(cli, run)["killed"].items() >= {"state": "killed", "seconds_left": None}.items()
    assert History.read(str(run)).status.state == "killed"


def test_the_report_has_each_experts_mean_load_and_skips_an_edited_line(runs, cli):
    loads = [[[0.5, 0.5], [0.9, 0.1]], [[0.5], "edited"], [[0.3, 0.7], [0.7, 0.3]]]
    rows = [{"step": step, **logged_load({"expert_load": load})} for step, load in enumerate(loads, 1)]
    assert [row.get("max_expert_load") for row in rows] == [1.8, None, 1.4]
    write_rows(runs / "early/metrics.jsonl", [rows[0], {"step": 2, "expert_load": loads[1]}, rows[2]])
    assert cli("report", runs / "early")[0] == 0
    shown = re.findall(r'title="Expert \d: (.*?)"', (runs / "early/report.html").read_text())
    assert shown == ["0.80", "1.20", "1.60", "0.40"]


def test_the_time_left_is_known_where_each_line_has_many_experts(runs):
    load = [[1 / 384] * 384] * 16
    rows = [{"step": n, "time": 2 * n, "expert_load": load} for n in range(1, 21)]
    write_rows(runs / "killed/metrics.jsonl", rows)
    write_rows(runs / "killed/events.jsonl", [{"event": "start", "step": 0}])
    lock = DiskLock(runs / "killed")
    assert Overview.read(runs / "killed").seconds_left == 2 * 980
    lock.release()


@pytest.mark.parametrize(
    ("seconds", "per_dispatch", "per_step"),
    [
        ([300] + [1] * 5, 1, None),
        ([300, 1, 200, 1, 1, 200, 1, 1, 1, 1], 1, 1),
        ([1, 1, 1, 1, 6] * 90 + [1], 1, 2),
        ([8, 0, 0, 0] * 11 + [8], 4, 2),
    ],
    ids=["too few steps", "compilations", "frequent evaluations", "several steps in a dispatch"],
)
def test_time_left_goes_by_the_usual_pace(seconds, per_dispatch, per_step):
    rows = [{"step": n, "time": sum(seconds[:n])} for n in range(1, len(seconds) + 1)]
    left = seconds_left(rows, resumed_from=0, steps=len(rows) + 100, per_dispatch=per_dispatch)
    assert left == (per_step and 100 * per_step)


def test_the_report_of_a_folder_names_steps_gaps_and_kills(runs, cli):
    rows = read_rows(runs / "early/metrics.jsonl")
    write_rows(runs / "early/metrics.jsonl", [rows[0], *rows[3:5]])
    (runs / "failed/metrics.jsonl").unlink()
    status, _, notices = cli("report", runs)
    assert (status, "damaged/config.json:1" in notices) == (0, True)
    text = " ".join(re.sub("<[^>]*>", " ", (runs / "report.html").read_text()).split())
    for words in (
        "exported step 4 none none",
        "eval: loss 1.5 at step 4, exported 2.5 at step 7 ",
        "early: metrics.jsonl lacks step 2 to 3; 6 to 7.",
        "failed: metrics.jsonl lacks step 1 to 7.",
        "killed step 7 7 7",
    ):
        assert words in text


def test_a_run_on_an_object_store_reads_the_same(runs):
    remote = UPath(f"memory://{uuid.uuid4().hex}/early")
    for path in (runs / "early").rglob("*.json*"):
        name = path.relative_to(runs / "early").as_posix()
        (remote / name.replace(".jsonl", "-0000000001.jsonl")).write_bytes(path.read_bytes())
    size = sum(path.stat().st_size for path in (runs / "early").rglob("*.json*"))
    assert vars(Overview.read(remote)) == vars(Overview.read(runs / "early")) | {
        "run": str(remote),
        "disk_bytes": size,
    }


@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_runs_of_every_format_are_shown(tmp_path, cli, number):
    with tarfile.open(FIXTURES / f"runs-format-{number}.tar.xz") as stored:
        logs = [member for member in stored if re.fullmatch(r"runs/[^/]+/\w+\.jsonl?", member.name)]
        stored.extractall(tmp_path, logs, filter="data")
    found = overviews(cli, tmp_path / "runs")
    assert set(found) == {path.name for path in (tmp_path / "runs").iterdir()}
    assert {(run["state"], run["step"]) for run in found.values()} == {("paused", 3)}
    assert cli("status", tmp_path / "runs")[1].count(" paused ") == len(found)


def test_what_holds_no_run_is_refused_alone_and_noticed_among_others(runs, cli):
    assert cli("status", runs / "notes")[0] == cli("status", runs, runs / "misspelt")[0] == 2
    status, out, notices = cli("status", runs / "notes", runs / "early@best")
    assert (status, "early" in out, "notes is not a run" in notices) == (0, True, True)


def test_status_does_not_wait_for_jax(runs):
    program = (
        "import sys; from meshloom.cli.main import main; main(sys.argv[1:]); sys.exit('jax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program, "status", runs], capture_output=True, text=True)
    assert (done.returncode, "killed" in done.stdout) == (0, True), done.stderr
