"""The settings with which a LoRA run starts, as they follow from its `--init` model."""

import logging
from dataclasses import replace

from meshloom.config.run_config import RunConfig
from meshloom.errors import require
from meshloom.jobs.lora.targets import Targets, any_layer, base_dtype, block_linears, head_modules
from meshloom.jobs.pretrained import Adapted, lasting_name
from meshloom.jobs.setup import Setup
from meshloom.mesh.param import VOCAB, named_params
from meshloom.pretrained.adapted import changed_tensors
from meshloom.pretrained.adapter import Factors
from meshloom.pretrained.folder import ModelFolder, PretrainedModel
from meshloom.pretrained.kept_files import chat_templates
from meshloom.pretrained.tensor_map import first_few, matches, tensor_map
from meshloom.storage.hub import at_commit

log = logging.getLogger(__name__)


def with_lora_decided(
    config: RunConfig, setup: Setup, pretrained: PretrainedModel | None, *, is_new: bool
) -> RunConfig:
    lora = config.lora
    base = pretrained.base if isinstance(pretrained, Adapted) else pretrained
    if is_new:
        is_lasting = isinstance(base, ModelFolder)  # A run's checkpoint may be deleted.
        name = at_commit(lasting_name(base.name), base.commit) if base and is_lasting else None
        if lora.base not in ("auto", None, name):
            log.warning("lora.base is ignored in a new run, whose base follows from --init.")
        lora = replace(lora, base=name)
    elif lora.base:
        lora = replace(lora, base=lasting_name(lora.base))
    if isinstance(pretrained, Adapted):
        adapter = pretrained.adapter
        lora = replace(
            lora,
            alpha=adapter.alpha if lora.alpha == "auto" else lora.alpha,
            rslora=adapter.is_rslora if lora.rslora == "auto" else lora.rslora,
            targets=lora.targets or _patterns(_factors_in_blocks(pretrained, setup)),
        )
    if pretrained and base:
        unlisted = [
            x for x in _needed_in_full(pretrained, base, setup) if not any(matches(x, p) for p in lora.full)
        ]
        lora = replace(lora, full=(*lora.full, *unlisted))
    lora = replace(lora, alpha=lora.chosen_alpha, rslora=lora.rslora is True)
    return replace(config, lora=lora).override({"lora.base_dtype": base_dtype(config)})


def continued_factors(pretrained: Adapted, setup: Setup, targets: Targets) -> dict[str, Factors]:
    """Those of an adapter that the run goes on training, by the names of their layers."""
    factors = {x: each for x, each in _factors_in_blocks(pretrained, setup).items() if x not in targets.full}
    name = pretrained.name
    merge = f"or merge it first, with `meshloom export {name} --out DIR`, and start from that."
    require(
        not any(each.magnitudes for each in factors.values()),
        f"{name} uses DoRA, which is read but not trained. Leave --lora out, {merge}",
    )
    rank = max((each.rank for each in factors.values()), default=0)
    require(
        rank <= (targets.config.lora.rank or 0),
        f"{name} has the rank {rank}, and this run goes on training it. Give --lora {rank} or more, {merge}",
    )
    left_out = sorted(factors.keys() - targets.adapted)
    require(
        not left_out,
        f"{name} adapts {first_few(left_out, 3)}, unlike this run. Add them to lora.targets, {merge}",
    )
    return factors


def _factors_in_blocks(pretrained: Adapted, setup: Setup) -> dict[str, Factors]:
    head = setup.objective.head
    model = setup.config.model.abstract(head)
    linears = set(block_linears(model, tensor_map(setup.config.model, model, head.kind)))
    renamed = {pretrained.base.weights.usual_name(x): each for x, each in pretrained.adapter.factors.items()}
    return {module: factors for module, factors in renamed.items() if module in linears}


def _patterns(factors: dict[str, Factors]) -> tuple[str, ...]:
    return tuple(sorted(set(map(any_layer, factors))))


def _needed_in_full(pretrained: PretrainedModel, base: PretrainedModel, setup: Setup) -> list[str]:
    """The layers that the base cannot give, and the embeddings if there are tokens to learn."""
    head = setup.objective.head
    model = setup.config.model.abstract(head)
    slices = tensor_map(setup.config.model, model, head.kind)
    shapes = base.shapes
    changed = set[str]()
    if isinstance(pretrained, Adapted):
        by_factors = {f"{module}.weight" for module in _factors_in_blocks(pretrained, setup)}
        changed = changed_tensors(pretrained.base, pretrained.adapter).keys() - by_factors
    had_template = bool(chat_templates(pretrained.kept_files))
    has_new_template = bool(chat_templates(setup.features.kept_files)) and not had_template
    has_new_tokens = pretrained.tokenizer is not None and setup.tokenizer.size > pretrained.tokenizer.size
    params = named_params(model)
    needed = [
        name.rpartition(".")[0]
        for path, where in slices.items()
        for name in where.stored_names
        if name in changed
        or shapes.get(name) != where.shape
        or (VOCAB in params[path].dims and (has_new_template or has_new_tokens))
    ]
    of_head = head_modules(slices, head)
    return [module for module in dict.fromkeys(needed) if module not in of_head]
