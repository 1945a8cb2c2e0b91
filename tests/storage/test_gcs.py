"""gs://, against an emulator. It and the client run in a network namespace that reaches nothing else."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

ENVIRONMENT = {
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9023",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
}


@pytest.fixture
def check(tmp_path):
    if not all(map(importlib.util.find_spec, ("gcsfs", "gcp_storage_emulator"))):
        pytest.skip("needs gcsfs and gcp-storage-emulator")
    isolated = ["unshare", "--net", "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make network namespaces")
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).parents[1])}
    outside = Path("/proc/self/ns/net").stat().st_ino

    def run(*arguments):
        command = [*isolated, sys.executable, "-m", "storage.on_gcs", *map(str, (outside, *arguments))]
        return subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=240)

    return run


@pytest.mark.exhaustive
def test_data_is_prepared_on_gcs_and_a_run_there_stops_resumes_and_exports(check, corpus, unbroken):
    done = check("run", corpus.text.parent, unbroken)
    assert done.returncode == 0, done.stderr


def test_a_lease_on_gcs_has_one_holder_and_says_if_conditions_are_ignored(check):
    done = check("lease")
    assert done.returncode == 0, done.stderr
