"""The axes of a mesh, and the rules that send named dimensions to them."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from meshloom.errors import InputError, require, unknown
from meshloom.mesh.param import EXPERT, KV_HEADS, LAYER, VOCAB, Param

# Outermost first. Devices that differ only in `tensor` are neighbours, because they talk the most.
AXES = ("data", "stage", "fsdp", "expert", "sequence", "tensor")
MAX_DEVICES = 1 << 16

Rules = Mapping[str, tuple[str, ...]]
Sizes = Mapping[str, int]

COMPUTE: Rules = {
    "batch": ("data", "fsdp", "expert"),
    "seq": ("sequence",),
    LAYER: ("stage",),
    EXPERT: ("expert",),
    **dict.fromkeys(("heads", KV_HEADS, "mlp", VOCAB), ("tensor",)),
}
# FSDP is the difference: a weight is stored split along `embed`, and is gathered only while it is used.
STORAGE: Rules = {**COMPUTE, "embed": ("fsdp",)}


def parse_mesh(text: str, rules: Rules | None = None) -> Sizes:
    """An axis that is not a standard one must be in `rules`, or it would split nothing."""
    sizes: dict[str, int] = {}
    known = [*AXES, *axes_in(rules or {})]
    for part in text.split(","):
        if not (match := re.fullmatch(r"\s*(\w+)\s*=\s*0*([1-9][0-9]{0,8})\s*", part)):
            raise InputError(f"The mesh {text!r} is not understood. Write it like data=2,tensor=4.")
        axis = match[1].lower()
        if axis not in known:
            advice = f"An axis of your own needs a rule, as in --rules mlp={axis}."
            raise InputError(f"{unknown('mesh axis', axis, dict.fromkeys(known))} {advice}")
        require(axis not in sizes, f"The mesh {text!r} names {axis} twice. Give each axis once.")
        sizes[axis] = int(match[2])
    require(math.prod(sizes.values()) <= MAX_DEVICES, f"The mesh {text!r} has over {MAX_DEVICES:,} devices.")
    return dict.fromkeys(AXES, 1) | sizes


def parse_rules(text: str | None) -> Rules:
    rules: dict[str, tuple[str, ...]] = {}
    for part in text.split(",") if text else ():
        if not (match := re.fullmatch(r"(\w+)=(\w+(\+\w+)*)", re.sub(r"\s", "", part))):
            raise InputError(f"The rules {text!r} are not understood. Write them like mlp=x,batch=y+z.")
        dim = match[1]
        axes = tuple(axis for axis in match[2].lower().split("+") if axis != "none")
        require(dim not in rules, f"The rules {text!r} name {dim} twice. For two axes, write {dim}=x+y.")
        require(len(set(axes)) == len(axes), f"The rule {part!r} names an axis twice. Give it once.")
        rules[dim] = axes
    return rules


def axes_in(rules: Rules) -> list[str]:
    return [axis for axes in rules.values() for axis in axes]


def rules_suit(rules: str | None, mesh: str | None) -> bool:
    """Whether a mesh has the axes that some rules name."""
    named = {part.partition("=")[0].strip().lower() for part in (mesh or "").split(",")}
    return set(axes_in(parse_rules(rules))) <= {*AXES, *named}


def format_mesh(sizes: Sizes) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1) or "data=1"


def ways(dim: str, rules: Rules, sizes: Sizes) -> int:
    return math.prod(sizes[axis] for axis in rules.get(dim, ()))


def misfit(params: Mapping[str, Param], rules: Rules, sizes: Sizes, *, padded: Collection[str]) -> str | None:
    """Why some weights cannot be split, if they cannot.

    The vocabulary of those in `padded` always can, and key-value heads that do not divide stay whole.
    """
    splitting = {axis for param in params.values() for dim in param.dims for axis in rules.get(dim, ())}
    if params and sizes.get("expert", 1) > 1 and "expert" not in splitting:
        return "has an `expert` axis, but the model has no experts to split"
    for path, param in params.items():
        used = [axis for dim in param.dims for axis in rules.get(dim, ()) if sizes[axis] > 1]
        if len(set(used)) < len(used):
            return f"would split two dimensions of {path} ({' '.join(param.dims)}) over the same axis"
        for dim, size in zip(param.dims, param.value.shape, strict=True):
            count = ways(dim, rules, sizes)
            if size % count and dim != KV_HEADS and not (dim == VOCAB and path in padded):
                return f"splits {dim!r} {count} ways, which does not divide its size of {size} in {path}"
    return None


def meshes(devices: int, axes: Sequence[str] = AXES) -> Iterator[dict[str, int]]:
    """Every way to arrange the devices."""
    if len(axes) == 1:
        yield {axes[0]: devices}
        return
    for size in (n for n in range(1, devices + 1) if devices % n == 0):
        yield from ({axes[0]: size} | rest for rest in meshes(devices // size, axes[1:]))


def nearest_mesh(wanted: Sizes, *, devices: int, fits: Callable[[Sizes], bool]) -> str | None:
    """The mesh of `devices` devices that fits and is most like `wanted`."""
    axes = [axis for axis, size in wanted.items() if size > 1 or axis in ("data", "fsdp")]

    def distance(sizes: Sizes) -> list[float]:
        return [abs(math.log(sizes[axis] / wanted[axis])) for axis in reversed(axes)]

    candidates = (dict.fromkeys(wanted, 1) | each for each in meshes(devices, axes))
    valid = [sizes for sizes in candidates if fits(sizes)]
    return format_mesh(min(valid, key=distance)) if valid else None
