"""What a setting says of itself decides whether a run may go on without it."""

from dataclasses import dataclass, replace
from typing import Annotated

import pytest

import meshloom as ml
from meshloom.config.changes import compare, refuse_adjustments
from meshloom.config.sections import ExecutionConfig
from meshloom.settings import ADJUSTABLE, FREE


@dataclass(frozen=True, kw_only=True)
class LaterExecution(ExecutionConfig):
    mesh_noise: int = 0  # Its section is otherwise harmless, and its name starts as a harmless one's does.
    colour: Annotated[int, FREE] = 0
    pace: Annotated[int, ADJUSTABLE] = 0


def test_a_new_setting_changes_the_run_unless_it_says_otherwise():
    stored = replace(ml.recipes.lm(size="tiny"), execution=LaterExecution())

    def changes_of(key):
        changes = compare(stored, stored.override({key: 1}), where="run")
        assert list(changes) == [key]
        return changes

    refuse_adjustments(changes_of("execution.colour"), stored, where="run")
    adjusted = changes_of("execution.pace")
    with pytest.raises(ml.InputError, match=r"execution\.pace is 1 here and 0 there.*meshloom resume"):
        refuse_adjustments(adjusted, stored, where="run")
    with pytest.raises(ml.InputError, match=r"execution\.mesh_noise is 1 here and 0 there.*cannot change"):
        changes_of("execution.mesh_noise")


@pytest.mark.parametrize("word", ["null", "None"])
def test_init_set_to_nothing_is_no_model(word):
    assert ml.recipes.lm(size="tiny", set={"init": word}) == ml.recipes.lm(size="tiny")


@pytest.mark.parametrize(("schedule", "recorded"), [("cosine", None), ("polynomial", 3)])
def test_a_power_that_the_schedule_lacks_gets_a_notice(schedule, recorded, caplog):
    config = ml.recipes.lm(size="tiny", set={"optimizer.schedule": schedule, "optimizer.power": 3})
    assert config.optimizer.resolved(10).power == recorded
    assert ("optimizer.power is ignored" in caplog.text) == (recorded is None)
