"""Using a model from Python."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from meshloom.arguments import checked
from meshloom.data.in_memory import Data, as_paths
from meshloom.errors import require
from meshloom.inference.loaded_model import LoadedModel
from meshloom.inference.options import Options
from meshloom.inference.scorer import UserMetric
from meshloom.storage.paths import PathLike, locate
from meshloom.tasks.task import Prediction

Messages = Sequence[Mapping[str, Any]]
Prompts = str | Sequence[str] | Messages | Sequence[str | Messages]


class Model:
    """What `load` gives. In its calls, a list of strings is always texts, and a single string a path."""

    def __init__(self, name: PathLike, options: Mapping[str, Any]) -> None:
        self._loaded = LoadedModel(name, options, generates=True)
        self._loaded.load()

    def __repr__(self) -> str:
        config = self._loaded.config
        return f"<meshloom model {config.init}: {config.model.architecture}, for {config.recipe}>"

    @property
    def labels(self) -> tuple[str, ...]:
        return getattr(self._loaded.config.task, "label_names", ())

    @checked
    def predict(self, data: Data) -> list[Prediction]:
        """A prediction for each record, in order. The data needs no labels."""
        return list(self.stream(data))

    def stream(self, data: Data) -> Iterator[Prediction]:
        """The same one by one, for more than fit in memory."""
        return _predictions(self._loaded, data)

    @checked
    def evaluate(self, data: Data = (), *, metrics: Mapping[str, UserMetric] | None = None) -> dict[str, Any]:
        """Without `data`, a run is scored on its held-out data."""
        with _files(data, strings_are_texts=True) as paths:
            return self._loaded.for_evaluation().evaluate(paths, metrics=metrics)

    @checked
    def generate(self, prompts: Prompts, *, chat: bool = False) -> list[dict[str, Any]]:
        """With `chat`, each text is a user's turn. A list of messages is always a conversation to answer."""
        return self._loaded.generate(_prompts(prompts), chat=chat)

    @checked
    def embed(self, texts: Data, *, prompt_name: str | None = None) -> np.ndarray:
        """A row of float32 for each text. `prompt_name` is "query", "document", or one of the model's own."""
        model = self._loaded.embedder(prompt_name)
        task = model.config.task
        whole = task.width(model.config.model.embed)
        width = min(task.dimensions or whole, whole)
        vectors = (each["prediction"] for each in _predictions(model, texts))
        return np.fromiter(vectors, np.dtype((np.float32, (width,))))

    @checked
    def score(self, prompts: str | Sequence[str], completions: str | Sequence[str]) -> list[float]:
        """Each completion's summed log-probability after its prompt. A single prompt stands for all."""
        completions = _texts(completions)
        prompts = [prompts] * len(completions) if isinstance(prompts, str) else _texts(prompts)
        return self._loaded.score(prompts, completions)


@checked
def load(model: PathLike, **options: Unpack[Options]) -> Model:
    """A model that stays on the devices, with its compiled programs, from one call to the next."""
    return Model(model, options)


@checked
def evaluate(
    model: PathLike,
    data: Data = (),
    *,
    metrics: Mapping[str, UserMetric] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """The scores that `meshloom eval` gives. Without `data`, a run is scored on its held-out data."""
    with _files(data) as paths:
        return LoadedModel(model, options).evaluate(paths, metrics=metrics)


@checked
def predict(model: PathLike, data: Data, **options: Unpack[Options]) -> list[Prediction]:
    """A prediction for each record, in order. The data needs no labels."""
    with _files(data) as paths:
        return LoadedModel(model, options, generates=True).predict(paths)


@checked
def generate(model: PathLike, prompts: Prompts, **options: Unpack[Options]) -> list[dict[str, Any]]:
    """For each prompt, the `text` and `ids` that follow it. The ids include the end token, if that came."""
    listed = _prompts(prompts)
    return LoadedModel(model, options, generates=True).generate(listed)


def _predictions(model: LoadedModel, data: Data) -> Iterator[Prediction]:
    if isinstance(data, list | tuple) and not data:
        return
    if isinstance(data, str) and (" " in data or data.isalpha()) and "*" not in data:
        is_path = os.path.exists(locate(data)) or "://" in data  # noqa: PTH110
        require(is_path, f"There is no file {data[:60]!r}. To predict on a text, put it in a list.")
    if isinstance(data, list) and model.is_reranker:  # As a CrossEncoder takes them.
        data = [dict(zip(("query", "document"), x, strict=True)) if _is_pair(x) else x for x in data]
    with _files(data, strings_are_texts=True) as paths:
        yield from model.predictions(paths)


def _is_pair(record: Any) -> bool:
    return isinstance(record, list | tuple) and len(record) == 2


@contextlib.contextmanager
def _files(data: Data, *, strings_are_texts: bool = False) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        yield as_paths(data, Path(folder), strings_are_texts=strings_are_texts)


def _prompts(prompts: Any) -> list[Any]:
    def is_conversation(value: Any) -> bool:
        return isinstance(value, list | tuple) and bool(value) and all(isinstance(x, Mapping) for x in value)

    if is_conversation(prompts):
        return [prompts]
    if isinstance(prompts, list | tuple) and any(map(is_conversation, prompts)):
        return [prompt if is_conversation(prompt) else _texts([prompt])[0] for prompt in prompts]
    return _texts(prompts)


def _texts(prompts: str | Sequence[str]) -> list[str]:
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    are_texts = all(isinstance(text, str) for text in texts) and not hasattr(prompts, "columns")
    require(are_texts, "The prompts must be a text, or a list of texts. For a table, use `predict`.")
    return texts
