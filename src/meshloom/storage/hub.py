"""Files of a model that is named by a folder or by its name on the Hugging Face hub."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import InputError, require
from meshloom.storage.paths import locate

log = logging.getLogger(__name__)


class Lookup(NamedTuple):
    file: Path | None
    hub_out_of_reach: bool = False
    """Whether the file is only assumed to be missing, as the hub could not be asked."""


def model_file(model: str, name: str) -> Path | None:
    """One of a model's files, or None if the model has no such file.

    With the hub out of reach, a model that is in the cache has just the files that are there.
    """
    return look_up(model, name).file


def look_up(model: str, name: str) -> Lookup:
    folder = locate(model)
    if folder.is_dir():
        candidates = (folder / name, folder / "tokenizer" / name)
        return Lookup(next((file for file in candidates if file.is_file()), None))
    # What can only be a path is not sent to the hub.
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model)
    is_file = model.endswith((".txt", ".json", ".model"))
    require(
        is_name and not is_file,
        f"{model}: no such file or folder. Check the path, or give a name on the hub.",
    )
    return _download(model, name)


def _download(model: str, name: str) -> Lookup:
    import huggingface_hub  # Slow to import, and a local run never needs it.
    from huggingface_hub import errors

    try:
        return Lookup(Path(huggingface_hub.hf_hub_download(model, name)))
    except errors.RemoteEntryNotFoundError:
        return Lookup(None)
    except (OSError, ValueError) as error:
        if _status(error.__cause__) == 404:  # A mirror's 404 does not say what is missing.
            return Lookup(None)
        if huggingface_hub.try_to_load_from_cache(model, name):  # The cache has noted that there is none.
            return Lookup(None)
        is_out_of_reach = isinstance(error, errors.LocalEntryNotFoundError) or _status(error) == 401
        if is_out_of_reach and _has_snapshot(model, name):
            if not isinstance(error.__cause__, errors.OfflineModeIsEnabled):
                log.warning("%s: the hub is out of reach, so it is taken to have no %s.", model, name)
            return Lookup(None, hub_out_of_reach=True)
        raise InputError(
            f"{model}: not a local folder, and the hub did not supply it ({type(error).__name__}). "
            "Check the name and the connection, or give a local folder."
        ) from None


def _status(error: BaseException | None) -> int | None:
    response = getattr(error, "response", None)
    return None if response is None else response.status_code


def _has_snapshot(model: str, name: str) -> bool:
    """Whether the model is in the cache, and no listing of its files there says that it has `name`."""
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(model, allow_patterns=name, local_files_only=True)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        return False
    return True
