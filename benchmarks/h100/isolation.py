"""Runs Python with JAX's CUDA plugin, which is only ever loaded where it has no network and no device."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
PLUGIN = Path(os.environ.get("MESHLOOM_CUDA_PLUGIN") or HERE.parents[1] / ".venv-cuda").resolve()
_UNSHARE = ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--net", "--map-root-user"]
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "TPU_SKIP_MDS_QUERY": "1",
    "XLA_FLAGS": "",
}


def obstacle() -> str | None:
    """What this machine lacks, if anything."""
    try:
        subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "needs the right to make network namespaces"
    if not (PLUGIN / "jax_plugins").is_dir():
        return f"needs JAX's CUDA plugin in {PLUGIN}, which `make cuda-plugin` installs"
    return None


def run_python(*arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[Any]:
    """It can import the modules of this folder. The options are those of `subprocess.run`."""
    path = filter(None, [os.environ.get("PYTHONPATH"), str(HERE), str(PLUGIN)])
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(path)}
    return subprocess.run([*_UNSHARE, sys.executable, *arguments], env=environment, **options)
