"""`meshloom verify`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Annotated

from tyro.conf import Positional, UseAppendAction, arg

from meshloom.cli.commands.planning import Report, print_report, table
from meshloom.cli.job_flags import JobFlags, all_recipes, given_settings
from meshloom.cli.terminal import ExecutionFlags
from meshloom.errors import InputError, require, unknown
from meshloom.storage.paths import locate

_TENSORS_NAMED = 5


@dataclass(frozen=True, kw_only=True)
class Verify(JobFlags):
    """Run a job for five steps, or --steps, on each mesh, and compare. Or replay part of an exact run."""

    recipe: Annotated[Positional[str], arg(metavar="RECIPE|DIR")]
    """From `meshloom recipes`. Or a run, to replay the steps up to its last checkpoint, or DIR@STEP."""
    mesh: Annotated[UseAppendAction[tuple[str, ...]], arg(metavar="AXIS=N,...")] = ()  # type: ignore[assignment]
    """Repeat it for each. The others are compared with the first, and a lone one with one device."""

    def __call__(self) -> int:
        is_recipe = self.recipe in all_recipes()
        if not (is_recipe or {"/", "@"} & set(self.recipe) or locate(self.recipe).exists()):
            raise InputError(f"{unknown('recipe', self.recipe, all_recipes())} Nor is there such a run.")
        report = self._compare() if is_recipe else self._replay()
        return 0 if report["same"] else 1

    def _compare(self) -> Report:
        from meshloom.planning.verify import verify

        config = self.resolved(mesh=None, rules=None)
        report = verify(config, self.mesh, steps=self.steps or 5, rules=self.rules)
        print_report(report, _bits_lines if config.train.exact else _verify_lines, as_json=self.json)
        return report

    def _replay(self) -> Report:
        from meshloom.planning.bits.replay import replay

        allowed = {
            "recipe",
            "exact",
            "data",
            "target_data",
            *(field.name for field in fields(ExecutionFlags)),
        }
        for field in fields(self):
            require(
                field.name in allowed or getattr(self, field.name) == field.default,
                f"A replay takes the run's own settings. Leave out --{field.name.replace('_', '-')}.",
            )
        require(len(self.mesh) <= 1, "A run is replayed on one mesh. Give --mesh once.")
        settings = given_settings(replace(self, exact=False))  # A replay is always exact.
        for key, given in (("data.paths", self.data), ("data.target_paths", self.target_data)):
            if given:  # Where the data now lies.
                settings[key] = [path for paths in given for path in paths]
        if self.mesh:
            [settings["execution.mesh"]] = self.mesh
        report = replay(self.recipe, set=settings)
        print_report(report, _replay_lines, as_json=self.json)
        return report


def _verify_lines(report: Report) -> Iterable[str]:
    rows = [
        (
            x["mesh"],
            f"{x['max_gradient_difference']:.1e}",
            f"{x['max_loss_difference']:.1e}",
            x["first_difference"] or "none",
        )
        for x in report["layouts"]
    ]
    yield from table((f"against {report['reference']}", "gradients", "losses", "first difference"), rows)
    yield ""
    if report["same"]:
        yield f"These are the same run, over {report['steps']} steps."
    else:
        yield f"These are not the same run. They first differ in {report['first_difference']}."


def _bits_lines(report: Report) -> Iterable[str]:
    rows = [(report["reference"], report["fingerprint"], "")]
    rows += [(x["mesh"], x["fingerprint"], x["first_difference"] or "none") for x in report["layouts"]]
    yield from (*table(("mesh", "fingerprint", "first difference"), rows), "")
    if report["same"]:
        groups = f"Groups in a step: {report['groups']:,}."
        yield f"These have the same bits, up to step {report['steps']:,}. {groups}"
    else:
        yield f"These are not the same run. They first differ in {report['first_difference']}."


def _replay_lines(report: Report) -> Iterable[str]:
    start = f"that of step {report['from']:,}" if report["from"] else "the run's start"
    checkpoint = f"The checkpoint of step {report['to']:,}, with the fingerprint {report['fingerprint']},"
    if report["same"]:
        yield f"{checkpoint} follows from {start}, bit for bit."
        return
    verdict = "does not follow" if report["tensors"] else "is not what the logs have, though it follows"
    yield f"{checkpoint} {verdict} from {start}. The first difference is in {report['first_difference']}."
    if tensors := report["tensors"]:
        more = f", and {len(tensors) - _TENSORS_NAMED:,} more" if len(tensors) > _TENSORS_NAMED else ""
        named = ", ".join(tensors[:_TENSORS_NAMED])
        yield f"After step {report['tensors_step']:,}, these differ: {named}{more}."
    if unlike := report["other_conditions"]:
        yield f"This machine is not like the run's, which may be the cause: {'; '.join(unlike)}."
    elif tensors:
        yield "A device computes wrongly, here or in the run, or its files were changed. Try other devices."
