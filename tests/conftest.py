import gc
import logging
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings
from jaxtyping import install_import_hook

gc.set_threshold(100_000)  # As the command does: tracing makes millions of objects that live on.
os.environ["HF_HUB_OFFLINE"] = "1"
# A process has one default device, so it runs either the tests marked `gpu` or all the others.
ON_GPU = bool(os.environ.get("MESHLOOM_TEST_GPU"))
if not ON_GPU:
    os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}  # For subprocesses and PyTorch.
    jax.config.update("jax_platforms", "cpu")
# The tests' programs are tiny and run a few times, so nearly all their time would go into optimising them.
if not (ON_GPU or os.environ.get("MESHLOOM_TEST_OPTIMISED")):
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):  # The older emitters compile in three quarters of the time.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
# Nothing may look for credentials or a cluster beyond what a test sets up.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "TPU_SKIP_MDS_QUERY": "1"}
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
install_import_hook(["meshloom.nn", "meshloom.models"], "typecheck.check")

SHARED = Path(__file__).parents[2] / "shared" / "data"


# All else that a test needs, CI installs.
EXPECTED_SKIPS = ("needs the real data", "needs the right to make network namespaces")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="fail a test that lacks a tool or a library")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_if_skipped((yield), collector.config)


def failed_if_skipped(report, config):
    reason = str(report.longrepr)
    if report.skipped and config.getoption("fail_on_skip") and not any(x in reason for x in EXPECTED_SKIPS):
        report.outcome = "failed"
        report.longrepr = f"An unexpected skip: {reason}"
    return report


def pytest_collection_modifyitems(config, items):
    elsewhere = {item for item in items if bool(item.get_closest_marker("gpu")) != ON_GPU}
    config.hook.pytest_deselected(items=list(elsewhere))
    items[:] = [item for item in items if item not in elsewhere]
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.shared_data)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return SHARED


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"  # Workers share it.
    jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    os.environ["MESHLOOM_CACHE"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    from helpers import write_corpus

    return write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def labelled(tmp_path_factory):
    from labelled import write_labelled

    return write_labelled(tmp_path_factory.mktemp("labelled"))


def reset_logger():
    """Undoes what a command sets up, which would decide what `caplog` holds from then on."""
    logger = logging.getLogger("meshloom")
    logger.handlers = []
    logger.propagate = True
    for name in ("meshloom", "absl", "huggingface_hub.file_download"):
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def fresh_logger():
    reset_logger()  # A fixture of wider scope may have run a command.
    yield
    reset_logger()


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, standard output and standard error."""
    from meshloom.cli.main import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        reset_logger()
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def unbroken(corpus, tmp_path_factory):
    """A finished run on one device, with a checkpoint of each of its steps. Copy it before changing it."""
    from helpers import THREE_EPOCHS, small_config

    import meshloom as ml

    settings = {"checkpoint.every": 1, "checkpoint.keep": 99, "out": tmp_path_factory.mktemp("unbroken")}
    return ml.run(
        small_config(corpus, THREE_EPOCHS | settings | {"eval.data": corpus.text, "eval.every": 2})
    ).out
