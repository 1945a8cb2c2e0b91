"""The releases of the libraries that a run's results depend on."""

from importlib import metadata

_LIBRARIES = ("meshloom", "jax", "jaxlib", "numpy", "optax", "orbax-checkpoint", "tokenizers")


def library_versions() -> dict[str, str]:
    return {name: library_version(name) for name in _LIBRARIES}


def library_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:  # As when meshloom runs from a checkout that is not installed.
        return "unknown"
