"""The releases of the libraries that a run's results depend on."""

import re
from importlib import metadata

_LIBRARIES = ("meshloom", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint", "tokenizers")
CUDA_PLUGIN = r"jax-cuda\d+-plugin"
_FOR_ACCELERATORS = rf"{CUDA_PLUGIN}|nvidia-(cudnn|nccl|cublas)(-cu\d+)?|libtpu"


def library_versions() -> dict[str, str]:
    return {name: library_version(name) for name in _LIBRARIES}


def accelerator_libraries() -> dict[str, str]:
    installed = {(each.name or "").lower().replace("_", "-") for each in metadata.distributions()}
    names = sorted(name for name in installed if re.fullmatch(_FOR_ACCELERATORS, name))
    return {name: metadata.version(name) for name in names}


def library_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # As when meshloom runs from a checkout that is not installed.
        return "unknown"
