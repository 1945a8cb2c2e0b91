"""Files of a model that is named by a folder, or by `NAME` or `NAME@REVISION` on the Hugging Face hub."""

import difflib
import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from meshloom.errors import InputError, require
from meshloom.storage.json_files import read_json_object
from meshloom.storage.paths import locate

log = logging.getLogger(__name__)

_HUB_NAME = r"(?P<repo>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")


class Lookup(NamedTuple):
    file: Path | None
    hub_out_of_reach: bool = False
    """Whether the file is only assumed to be missing, as the hub could not be asked."""
    commit: str | None = None
    """Of a file from the hub."""


def model_file(model: str, name: str) -> Path | None:
    """One of a model's files, or None if the model has no such file.

    With the hub out of reach, a model that is in the cache has just the files that are there.
    """
    return look_up(model, name).file


def read_stated(folder: str, name: str) -> dict[str, Any]:
    """A JSON file of a model's, which is empty if it is not there."""
    file = model_file(folder, name)
    return read_json_object(file) if file else {}


def look_up(model: str, name: str) -> Lookup:
    folder = locate(model)
    if folder.is_dir():
        candidates = (folder / name, folder / "tokenizer" / name)
        return Lookup(next((file for file in candidates if file.is_file()), None))
    # What can only be a path is not sent to the hub.
    parts = re.fullmatch(_HUB_NAME, model)
    unversioned, at, _ = model.rpartition("@")
    require(
        not (at and unversioned and locate(unversioned).is_dir()),
        f"{model}: {unversioned} is a folder, and only a model on the hub has revisions. "
        "Leave that out, or for a run's checkpoint write @STEP or @best.",
    )
    if not parts or model.endswith((".txt", ".json", ".model")):
        raise InputError(f"{model}: no such file or folder. Check the path, or give a name on the hub.")
    return _download(_HubModel(model, parts["repo"], parts["revision"]), name)


def at_commit(model: str, commit: str | None) -> str:
    """A name for a model on the hub that later changes to it do not reach."""
    return f"{model.partition('@')[0]}@{commit}" if commit else model


class _HubModel(NamedTuple):
    name: str
    repo: str
    revision: str | None


def _download(model: _HubModel, name: str) -> Lookup:
    import huggingface_hub  # Slow to import, and a local run never needs it.
    from huggingface_hub import errors

    try:
        file = Path(huggingface_hub.hf_hub_download(model.repo, name, revision=model.revision))
    except errors.RemoteEntryNotFoundError:
        return Lookup(None)
    except Exception as error:  # A cut download raises whatever its client does: httpx, httpx2 or Xet.
        return _missing(model, name, error)
    return Lookup(file, commit=file.parents[name.count("/")].name)  # The cache has snapshots/COMMIT/NAME.


def _missing(model: _HubModel, name: str, error: Exception) -> Lookup:
    """After a failure, a file counts as missing only if the hub or the cache gives reason to think so."""
    from huggingface_hub import errors

    is_unanswered = isinstance(error, errors.LocalEntryNotFoundError)
    if is_unanswered and _status(error.__cause__) == 404:  # A mirror's 404 does not say what is missing.
        return Lookup(None)
    if _cached(model, name):  # The cache has noted that there is none.
        return Lookup(None)
    if isinstance(error, errors.GatedRepoError):
        if any(isinstance(_cached(model, weights), str) for weights in _WEIGHTS):
            log.warning("%s: the hub denies access to it, so it is taken to have no %s.", model.name, name)
            return Lookup(None)
    elif (is_unanswered or _status(error) == 401) and _has_snapshot(model, name):
        if not isinstance(error.__cause__, errors.OfflineModeIsEnabled):
            log.warning("%s: the hub is out of reach, so it is taken to have no %s.", model.name, name)
        return Lookup(None, hub_out_of_reach=True)
    raise InputError(f"{model.name}: {_explain(model, name, error)}") from None


def _explain(model: _HubModel, name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    if isinstance(error, errors.GatedRepoError):
        return (
            f"the model is gated. Ask for access at {constants.ENDPOINT}/{model.repo}, and once you have it, "
            "log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"the hub has no revision {model.revision} of this model. Name a branch, a tag or a commit."
    if isinstance(error, errors.HfHubHTTPError | errors.LocalEntryNotFoundError | ValueError):
        folders = [str(each) for each in Path(model.repo).parent.glob("*/")]
        nearest = difflib.get_close_matches(model.repo, folders, n=1, cutoff=0.85)
        hint = f" Or did you mean the folder {nearest[0]}?" if nearest else ""
        return (
            f"not a local folder, and the hub did not supply it ({type(error).__name__}). "
            "Check the name and the connection, or give a local folder. "
            f"A private model needs HF_TOKEN.{hint}"
        )
    if isinstance(error, OSError) and error.errno:
        return (
            f"{name} cannot be written in {constants.HF_HUB_CACHE} ({error.strerror}). "
            "Repair that, or set HF_HUB_CACHE to another folder."
        )
    return (
        f"the download of {name} broke off ({type(error).__name__}). "
        "Check the connection, and run this again: the files that are complete are kept."
    )


def _status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else response.status_code


def _cached(model: _HubModel, name: str) -> object:
    """The file's path, or a marker if the cache knows that the model has no such file, or None."""
    import huggingface_hub

    return huggingface_hub.try_to_load_from_cache(model.repo, name, revision=model.revision)


def _has_snapshot(model: _HubModel, name: str) -> bool:
    """Whether the model is in the cache, and no listing of its files there says that it has `name`."""
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(
            model.repo, revision=model.revision, allow_patterns=name, local_files_only=True
        )
    except huggingface_hub.errors.LocalEntryNotFoundError:
        return False
    return True
