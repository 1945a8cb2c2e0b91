"""`meshloom doctor` passes a sound machine, and each of its checks finds the fault that it is for."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib import metadata

import jax
import pytest

from meshloom.errors import RunError
from meshloom.jobs.kernels.choice import PLATFORM_KERNELS
from meshloom.jobs.versions import library_versions
from meshloom.mesh import layout, processes
from meshloom.nn.attention.kernels import KERNELS
from meshloom.nn.attention.plain import PLAIN
from meshloom.nn.attention.spec import Backend
from meshloom.planning.doctor import kernels, machine, report, same_run, speed
from meshloom.planning.doctor.finding import Finding
from meshloom.planning.hardware import CHIPS, chip_of_kind
from meshloom.training import step

SMALLER = ["--set", "model.layers=1"]


@pytest.fixture
def doctor(cli, monkeypatch, tmp_path):
    """The status and the checks by name. The machine's files are in `tmp_path`, and nothing is trained."""
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(machine, "accelerator_libraries", dict)
    monkeypatch.setattr(report, "check_same_run", lambda *_: Finding("skipped", ""))
    monkeypatch.setattr(speed, "_REPEATS", 0)

    def run(*flags, devices=2):
        status, out, err = cli("doctor", "--json", "--devices", devices, *flags)
        assert "Training on" not in err  # Its own jobs keep quiet.
        found = json.loads(out)
        assert found["ok"] == (status == 0)
        return status, {check["name"]: check for check in found["checks"]}

    return run


def failed(checks):
    return {name: check["detail"] for name, check in checks.items() if check["status"] == "failed"}


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.fixture
def any_platform(monkeypatch):
    """As if JAX_PLATFORMS were not set. JAX has chosen the CPU by then."""
    jax.devices()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    jax.config.update("jax_platforms", None)
    yield
    jax.config.update("jax_platforms", "cpu")


@pytest.mark.exhaustive
def test_two_processes_give_one_report():
    command = [sys.executable, "-m", "meshloom", "launch", "-n", "2", "--", "doctor", "--json", *SMALLER]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    checks = {check["name"]: check for check in found["checks"]}
    assert [each["devices"] for each in found["processes"]] == [["cpu"], ["cpu"]]
    assert {
        checks[name]["status"] for name in ("processes", "product", "all-reduce", "same run", "same bits")
    } == {"ok"}
    assert checks["same run"]["detail"].startswith("fsdp=2 (2 microbatches) and data=2 agree")


@pytest.mark.exhaustive
def test_a_card_that_jax_does_not_see_is_shown_with_its_fix(cli, doctor, any_platform, tmp_path):
    assert doctor()[0] == 0
    write(tmp_path / "dev/nvidia0")
    status, out, _ = cli("doctor", "--devices", 1)
    assert status == 1
    for part in (f"jax {jax.__version__}", "1 x cpu", "pip install 'meshloom[cuda]'", "Failed: accelerator."):
        assert part in out


def test_the_fix_follows_from_why_the_card_is_unseen(any_platform, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    write(tmp_path / "sys/bus/pci/devices/0/vendor", "0x10de\n")
    write(tmp_path / "sys/bus/pci/devices/0/class", "0x068000\n")
    assert machine.check_accelerator().status == "ok"  # A bridge.
    write(tmp_path / "sys/bus/pci/devices/0/class", "0x030200\n")
    assert "Install NVIDIA's driver" in machine.check_accelerator().fix

    write(tmp_path / "dev/nvidia3")
    jaxlib = metadata.version("jaxlib")
    for version, fix in (("0.4.1", f"jax-cuda12-plugin=={jaxlib}"), (jaxlib, "LD_LIBRARY_PATH")):
        write(
            tmp_path / "plugin/jax_cuda12_plugin-0.dist-info/METADATA",
            f"Name: jax_cuda12_plugin\nVersion: {version}",
        )
        monkeypatch.syspath_prepend(tmp_path / "plugin")
        assert fix in machine.check_accelerator().fix
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES" in machine.check_accelerator().fix
    jax.config.update("jax_platforms", "cpu")
    assert machine.check_accelerator().status == "note"


def test_a_back_end_that_does_not_start_is_reported(doctor, monkeypatch):
    def refuse(_):
        raise RuntimeError("Unable to initialize backend 'cuda'\nand much more")

    monkeypatch.setattr(layout, "find_devices", refuse)
    status, checks = doctor()
    assert status == 1
    assert failed(checks) == {
        "accelerator": "It did not run (RuntimeError: Unable to initialize backend 'cuda')."
    }


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"versions": {"jax": "2", "python": "3.11"}}, "jax: 2 against 1"),
        ({"devices": ["H100"]}, "devices: 1 x H100 against 2 x H100"),
        ({"versions": {"jax": "1", "python": "3.13"}}, None),
    ],
)
def test_processes_that_differ_are_found(change, fault):
    first = {"host": "a", "devices": ["H100", "H100"], "versions": {"jax": "1", "python": "3.11"}}
    finding = machine.check_alike([first, first, first | {"host": "c"} | change])
    assert finding.status == ("failed" if fault else "ok")
    assert not fault or finding.detail == f"Process 2, on c, differs from process 0 in its {fault}."


def test_one_process_with_a_fault_fails_the_check_for_all():
    merged = report.most_serious([Finding("ok", "Fine."), Finding("failed", "Broken."), Finding("note", "")])
    assert merged == Finding("failed", "In process 1: Broken.")


@pytest.mark.parametrize(("has_it", "status"), [(True, "ok"), (False, "note")])
def test_it_says_whether_bfloat16_pays(monkeypatch, has_it, status):
    monkeypatch.setattr(machine, "cpu_has_bfloat16", lambda: has_it)
    assert machine.check_bfloat16().status == status


@pytest.mark.system
def test_wrong_products_and_sums_are_found(doctor, monkeypatch):
    monkeypatch.setattr(speed, "product", lambda matrix: matrix @ matrix.T)
    monkeypatch.setattr(speed, "sum_rows", lambda rows: rows[0] * len(rows))
    status, checks = doctor()
    assert (status, list(failed(checks))) == (1, ["product", "all-reduce"])
    assert "a product is off by" in checks["product"]["detail"]
    assert "wrong sum" in checks["all-reduce"]["detail"]


@pytest.mark.system
def test_a_check_that_crashes_fails_and_the_others_go_on(cli, doctor, monkeypatch):
    def exhaust(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(speed, "product", exhaust)
    status, checks = doctor()
    assert (status, list(failed(checks)), checks["all-reduce"]["status"]) == (1, ["product"], "ok")
    monkeypatch.setattr(processes, "count", lambda: 2)
    with pytest.raises(RunError, match=r"in process 0.*RESOURCE_EXHAUSTED"):
        report._run(lambda: exhaust(None))


@pytest.mark.parametrize(
    ("rates", "is_shared", "status"),
    [
        ([780, 800], False, "ok"),
        ([520, 800], False, "failed"),
        ([520, 800], True, "ok"),
        ([400, 400], False, "failed"),
    ],
)
def test_a_device_that_lags_the_others_or_its_peak_fails(rates, is_shared, status):
    by_name = {f"device {number}": rate * 1e12 for number, rate in enumerate(rates)}
    finding = speed.judge_rates(by_name, dtype="bfloat16", peak=989e12, is_shared=is_shared)
    assert (finding.status, "device 0" in finding.detail) == (status, True)


def test_a_card_is_not_held_to_the_peak_of_one_with_a_like_name():
    assert chip_of_kind("NVIDIA A100-SXM4-80GB") == CHIPS["a100"]
    assert chip_of_kind("TPU v5p") == CHIPS["tpu-v5p"]
    assert chip_of_kind("NVIDIA RTX A1000") is None


def test_a_slow_link_gets_a_note():
    statuses = [speed.judge_bandwidth(rate, devices=8, usual=450e9).status for rate in (350e9, 20e9)]
    assert statuses == ["ok", "note"]


@pytest.mark.system
def test_a_kernel_that_is_wrong_fails(doctor, monkeypatch):
    def ignores_the_window(q, k, v, spec, layout):
        return PLAIN.attend(q, k, v, replace(spec, window=None), layout)

    monkeypatch.setitem(PLATFORM_KERNELS, "cpu", "cudnn")
    monkeypatch.setitem(KERNELS, "cudnn", Backend(frozenset({"window"}), ignores_the_window))
    monkeypatch.setattr(kernels, "trial", kernels.trial.__wrapped__)  # Without its cache.
    names = ("causal", "causal window", "bias")
    monkeypatch.setattr(kernels, "CASES", {name: kernels.CASES[name] for name in names})
    status, checks = doctor()
    assert status == 1
    assert [checks[f"attention, {name}"]["status"] for name in names] == ["ok", "failed", "skipped"]


@pytest.mark.system
def test_a_fault_in_adding_up_microbatches_fails_promise_1(doctor, monkeypatch):
    monkeypatch.setattr(report, "check_same_run", same_run.check_same_run)
    monkeypatch.setattr(step, "_sum_microbatches", lambda tree: jax.tree.map(lambda x: x[0], tree))
    status, checks = doctor(*SMALLER, devices=1)
    assert (status, list(failed(checks))) == (1, ["same run"])
    assert "(2 microbatches) and data=1 differ in" in checks["same run"]["detail"]


def test_any_number_of_devices_gets_a_mesh():
    meshes = [same_run.mixed_mesh(devices) for devices in (1, 3, 6, 8)]
    assert meshes == ["data=1", "data=3", "data=3,fsdp=2", "data=2,fsdp=2,tensor=2"]


def test_a_mesh_that_does_not_fit_is_bad_input(cli):
    status, _, error = cli("doctor", "--mesh", "data=999")
    assert (status, "too many" in error) == (2, True)


def test_a_checkout_that_is_not_installed_has_an_unknown_version(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    assert library_versions()["meshloom"] == "unknown"
