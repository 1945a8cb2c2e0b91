"""`meshloom eval` and `generate`, and the flags that `predict` shares with them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

from tyro.conf import Positional, UseAppendAction, arg

from meshloom.cli.scores import score_lines
from meshloom.cli.terminal import ExecutionFlags, Paths
from meshloom.errors import printable
from meshloom.settings import parse_assignments

if TYPE_CHECKING:
    from meshloom.inference.loaded_model import LoadedModel


@dataclass(frozen=True, kw_only=True)
class _ModelFlags(ExecutionFlags):
    model: Annotated[Positional[str], arg(metavar="MODEL")]
    """A hub name, a Hugging Face folder, or a run: DIR, DIR@STEP or DIR@best."""
    recipe: Annotated[str | None, arg(metavar="NAME")] = None
    """What the model's head is for, if its config does not say."""
    batch: int | None = None
    """Examples at a time, over all devices. It does not change the results."""
    length: int | None = None
    """The most tokens in an example. The default is what the model was trained with, or can take."""
    target_length: int | None = None
    """The most tokens in an encoder-decoder's target."""
    index: Annotated[str | None, arg(metavar="DIR")] = None
    """For rag: the passages, if not those that the model was trained with. For rerank: the candidates."""
    dtype: Annotated[str | None, arg(metavar="NAME")] = None
    """What to compute in: float32, float16, or bfloat16, which is the default on accelerators."""
    out: Annotated[str | None, arg(metavar="FILE")] = None
    """Write the result as JSON to this file, which is replaced if it exists."""

    @contextlib.contextmanager
    def load(self, *inputs: str, generates: bool = True, **more: Any) -> Iterator["LoadedModel"]:
        from meshloom.inference.loaded_model import LoadedModel
        from meshloom.inference.options import KEYS
        from meshloom.runs.progress import progress_callback
        from meshloom.storage.files import check_writable

        if self.out is not None:
            check_writable(self.out, inputs=inputs)
        options = {f.name: getattr(self, f.name) for f in fields(self) if f.name in (*KEYS, "recipe", "chat")}
        options["stop_strings"] = options.get("stop_strings") or None
        options = options | more | {"set": parse_assignments(self.set)}
        loaded = LoadedModel(self.model, options, generates=generates)
        with progress_callback() as loaded.on_progress:
            yield loaded

    def write_result(self, stored: str, *, shown: str | None) -> None:
        """`stored` goes to --out, and `shown` to standard output."""
        from meshloom.mesh import processes
        from meshloom.storage.files import write_atomically
        from meshloom.storage.paths import locate

        if processes.rank() == 0:
            if self.out is not None:
                write_atomically(locate(self.out), stored + "\n")
            if shown is not None:
                print(shown)


@dataclass(frozen=True, kw_only=True)
class DecodingFlags(_ModelFlags):
    chat: bool = False
    """Put prompts and conversations through the model's chat template."""
    system: Annotated[str | None, arg(metavar="TEXT")] = None
    """The system turn of conversations that have none. It implies --chat."""
    max_new_tokens: int | None = None
    """The most tokens to generate after a prompt. By default, as the model says, or 64, or a target's."""
    min_new_tokens: int | None = None
    """No end token comes before this many others."""
    beams: int | None = None
    """Search with this many beams."""
    length_penalty: float | None = None
    """A beam's log-probability is divided by its length to this power."""
    repetition_penalty: float | None = None
    """Above 1, tokens that the text already has become less likely."""
    no_repeat_ngram_size: int | None = None
    """No run of this many tokens comes twice. 0 allows any."""
    stop_strings: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="TEXT")] = ()
    """End a text with the token that completes this. May be repeated."""
    sample: bool = False
    """Sample as the model's own settings suggest. Each of the next four flags samples too."""
    temperature: float | None = None
    """Sample at this temperature. 0 takes the likeliest token."""
    top_k: int | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample from the fewest likeliest tokens that have this much of the probability."""
    min_p: float | None = None
    """Sample from the tokens that have at least this share of the likeliest one's probability."""
    seed: int | None = None
    """Decides what is sampled, which is the same on any mesh and in any batch."""


@dataclass(frozen=True, kw_only=True)
class Eval(DecodingFlags):
    """Score a model on labelled data, or a language model on text."""

    data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """Files, globs or folders. For a run, the default is its first held-out dataset."""
    target_data: Annotated[Paths, arg(metavar="PATH...")] = ()
    """For an encoder-decoder: the targets, if --data is a text on each line or WMT's SGML."""

    def __call__(self) -> None:
        from meshloom.storage.json_files import strict_json

        paths = [path for paths in self.data for path in paths]
        targets = [path for paths in self.target_data for path in paths]
        with self.load(*paths, *targets, generates=False, target_data=targets or None) as loaded:
            scores = loaded.evaluate(paths)
        table = "\n".join(score_lines(scores))
        self.write_result(strict_json(scores), shown=strict_json(scores) if self.json else table)


@dataclass(frozen=True, kw_only=True)
class Generate(DecodingFlags):
    """Continue each prompt with a language model, or answer it with an encoder-decoder or with retrieval."""

    prompts: Annotated[Positional[tuple[str, ...]], arg(metavar="PROMPT...")]
    """Each in quotes."""

    def __call__(self) -> None:
        from meshloom.storage.json_files import strict_json

        with self.load() as loaded:
            generated = loaded.generate(self.prompts)
        texts = [_with_passages(each) for each in generated]
        is_answer = self.chat or self.system is not None or self.recipe == "chat"
        if loaded.config.recipe in ("lm", "chat") and not is_answer:
            texts = [prompt + text for prompt, text in zip(self.prompts, texts, strict=True)]
        plain = "\n\n".join(map(for_terminal, texts))
        self.write_result(strict_json(generated), shown=strict_json(generated) if self.json else plain)


def for_terminal(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def _with_passages(generated: dict[str, Any]) -> str:
    if "passages" not in generated:
        return generated["text"]
    lines = [" ".join(f"[{x['id']}] {x['title']} | {x['text']}".split()) for x in generated["passages"]]
    return "\n  ".join([generated["text"].strip(), *(line.replace("] |", "]", 1) for line in lines)])
