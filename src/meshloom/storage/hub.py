"""Files of a model that is named by a folder or by its name on the Hugging Face hub."""

import re
from pathlib import Path

from meshloom.errors import InputError, require
from meshloom.storage.paths import locate

# Files that a model can do without, if it has one of these.
_ALSO_CACHED = {
    "tokenizer.json": ("vocab.txt", "vocab.json"),
    "vocab.txt": ("vocab.json",),
    "added_tokens.json": ("vocab.txt", "vocab.json"),
    "model.safetensors": ("model.safetensors.index.json",),
}


def model_file(model: str, name: str) -> Path | None:
    """One of a model's files, or None if the model has no such file."""
    folder = locate(model)
    if folder.is_dir():
        return next((file for file in (folder / name, folder / "tokenizer" / name) if file.is_file()), None)
    # What can only be a path is not sent to the hub.
    is_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) and not model.endswith(
        (".txt", ".json", ".model")
    )
    require(is_name, f"{model}: no such file or folder. Check the path, or give a name on the hub.")

    import huggingface_hub  # Slow to import, and a local run never needs it.
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # A mirror's 404 does not say what is missing. With the hub out of reach, the cache is all there is.
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        witnesses = (name, *_ALSO_CACHED.get(name, ()))
        if status == 404 or any(huggingface_hub.try_to_load_from_cache(model, each) for each in witnesses):
            return None
        raise InputError(
            f"{model}: not a local folder, and the hub did not supply it ({type(error).__name__}). "
            "Check the name and the connection, or give a local folder."
        ) from None
