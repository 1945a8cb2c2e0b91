"""What programs and scripts may rely on. A line of interface.txt may be added, and none may change or go."""

import dataclasses
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import meshloom as ml
from meshloom import settings
from meshloom.cli.job_flags import all_recipes
from meshloom.cli.main import COMMANDS
from meshloom.inference import options as inference
from meshloom.inference.api import Model
from meshloom.models.registry import FAMILIES
from meshloom.recipes.options import Options
from meshloom.runs.result import Result
from meshloom.training.loop import Step


def arguments(name, function):
    """A line for each. Those that may be given by position have their number."""
    for number, each in enumerate(inspect.signature(function).parameters.values()):
        place = f" {number}" * (each.kind is each.POSITIONAL_OR_KEYWORD)
        default = "" if each.default is each.empty or callable(each.default) else f"={each.default!r}"
        if not each.name.startswith("_") and each.kind is not each.VAR_KEYWORD:
            yield f"{name}({each.name}{default}){place}"


def commands(union, prefix=""):
    for command in typing.get_args(union):
        if typing.get_origin(command) is typing.Annotated:
            yield from commands(typing.get_args(command)[0], "data ")
        else:
            yield prefix + command.__name__.lower(), command


def interface():
    for name in ml.__all__:
        yield f"ml.{name}"
        if callable(thing := getattr(ml, name)) and not name.endswith(("Error", "Stopped")):
            yield from arguments(f"ml.{name}", thing)
    yield from (f"ml.recipes.{name}" for name in ml.recipes.__all__)
    yield from (f"option of recipes: {name}" for name in Options.__annotations__)
    yield from (
        f"option of evaluate, predict and generate: {name}" for name in inference.Options.__annotations__
    )
    for kind in (Result, Step, Model):
        names = {*vars(kind), *inspect.get_annotations(kind)}
        yield from (f"{kind.__name__}.{name}" for name in sorted(names) if not name.startswith("_"))
    for name, command in commands(COMMANDS):
        for field in (each for each in dataclasses.fields(command) if "Suppress" not in str(each.type)):
            is_positional = "Positional" in str(field.type)
            yield f"meshloom {name} " + (
                field.name.upper() if is_positional else f"--{field.name.replace('_', '-')}"
            )
    for recipe in all_recipes().values():
        yield from (f"--set {key}" for key in settings.keys(recipe(size="tiny")))
    yield from (
        f"--set model.{key}" for family in FAMILIES.values() for key in settings.keys(family.defaults)
    )


def test_the_interface_is_as_it_was_released():
    released = Path(__file__).with_name("interface.txt").read_text().splitlines()
    assert set(released) - set(interface()) == set(), "these have gone"
    assert set(interface()) - set(released) == set(), "add these to interface.txt, for good"


def test_the_manual_names_every_command_and_flag():
    manual = (Path(__file__).parents[1] / "docs/command-line.md").read_text()
    words = {word for line in interface() if line.startswith("meshloom ") for word in line.split()[1:]}
    assert {
        word for word in words if not word.isupper() and not re.search(rf"{word}(?![\w-])", manual)
    } == set()


def test_version(cli):
    status, out, _ = cli("--version")
    assert (status, bool(re.fullmatch(r"meshloom \d+\.\d+\.\d+\n", out))) == (0, True)


@pytest.mark.parametrize(("words", "offered"), [("rep", "report"), ("train --micro", "--microbatches")])
def test_bash_completes_commands_and_flags(cli, words, offered):
    script = cli("completion", "bash")[1]
    function = re.search(r"complete .*-F (\S+)", script)[1]
    typed = f"COMP_WORDS=(meshloom {words}); COMP_CWORD={len(words.split())}; COMP_LINE='meshloom {words}'"
    program = f'{script}\n{typed}; COMP_POINT=${{#COMP_LINE}}; {function}; echo "${{COMPREPLY[@]}}"'
    assert offered in subprocess.run(["bash"], input=program, capture_output=True, text=True).stdout.split()


@pytest.mark.parametrize(
    ("module", "extra", "command"),
    [
        ("upath", "s3", "data count s3://bucket/text.txt"),
        ("faiss", "retrieval", "index table.parquet --encoder . --out index --approximate"),
        ("mlperf_logging.mllog.mllog", "mlperf", "train lm --size tiny --set execution.mlperf=true"),
    ],
)
def test_a_missing_extra_names_the_command_that_installs_it(
    cli, tmp_path, monkeypatch, module, extra, command
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    Path("table.parquet").write_bytes(b"PAR1\x15\x04\x15\0PAR1")
    status, _, error = cli(*command.split())
    assert (status, f"pip install 'meshloom[{extra}]'" in error) == (2, True), error
