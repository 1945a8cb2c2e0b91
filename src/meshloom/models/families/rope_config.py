"""Rotary positions in config.json.

Version 4 of `transformers` has `rope_theta` and `rope_scaling`, and 5 has both in `rope_parameters`.
Either is read, and both are written.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshloom.errors import require
from meshloom.models.family import Json
from meshloom.nn.rotary import Rotary, yarn_amplitude

_ORIGINAL = "original_max_position_embeddings"
# The settings of each kind of scaling, and what config.json calls them.
_SCALINGS: Mapping[str, Mapping[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_positions": _ORIGINAL,
    },
    "yarn": {
        "factor": "factor",
        "original_positions": _ORIGINAL,
        "beta_slow": "beta_slow",
        "beta_fast": "beta_fast",
        "truncate": "truncate",
        "attention_factor": "attention_factor",
    },
}


def read_rope(stated: Json, *, positions: int, theta: float = Rotary.theta) -> Json:
    """The arguments are the family's defaults."""
    key = "rope_scaling" if stated.get("rope_scaling") else "rope_parameters"
    parameters = {"rope_theta": stated.get("rope_theta", theta), **_object(stated, key)}
    if stated.get(_ORIGINAL):
        parameters[_ORIGINAL] = stated[_ORIGINAL]
    return _settings(parameters, stated, key=key, positions=positions)


def write_rope(rope: Rotary) -> Json:
    return {
        "rope_theta": rope.theta,
        "rope_scaling": _scaling(rope) if rope.scaling else None,
        "rope_parameters": _parameters(rope),
    }


@dataclass(frozen=True, kw_only=True)
class TwoRopes:
    """For a family whose layers with a window have a theta of their own, the setting `window_theta`."""

    theta_key: str
    window_theta_key: str
    scales_window: bool
    """Whether those layers are scaled as the others are, or not at all."""

    def read(self, stated: Json, *, positions: int, theta: float, window_theta: float) -> Json:
        """The arguments are the family's defaults."""
        by_layer_type = _object(stated, "rope_parameters")
        scaling = _object(stated, "rope_scaling")
        key = "rope_scaling" if scaling else "rope_parameters"
        require(
            set(by_layer_type) <= {"full_attention", "sliding_attention"},
            "rope_parameters must have the keys full_attention and sliding_attention.",
        )

        def read(layer_type: str, theta: Any, scaling: Json) -> dict[str, Any]:
            parameters = {"rope_theta": theta, **_object(by_layer_type, layer_type), **scaling}
            return _settings(parameters, stated, key=key, positions=positions)

        full = read("full_attention", stated.get(self.theta_key, theta), scaling)
        sliding = read(
            "sliding_attention",
            stated.get(self.window_theta_key, window_theta),
            scaling if self.scales_window else {},
        )
        expected = full if self.scales_window else {"rope.scaling": None}
        require(
            sliding == expected | {"rope.theta": sliding["rope.theta"]},
            "rope_parameters gives sliding_attention a scaling of its own, which is not supported.",
        )
        return full | {"window_theta": sliding["rope.theta"]}

    def write(self, full: Rotary, sliding: Rotary) -> Json:
        return {
            self.theta_key: full.theta,
            self.window_theta_key: sliding.theta,
            **({"rope_scaling": _scaling(full)} if full.scaling else {}),
            "rope_parameters": {
                "full_attention": _parameters(full),
                "sliding_attention": _parameters(sliding),
            },
        }


def _object(stated: Json, key: str) -> Json:
    value = stated.get(key) or {}
    require(isinstance(value, dict), f"{key} is {value!r}. It must be a JSON object.")
    return value


def _settings(parameters: Json, stated: Json, *, key: str, positions: int) -> dict[str, Any]:
    positions = stated.get("max_position_embeddings", positions)
    rope = {"partial_rotary_factor": stated.get("partial_rotary_factor"), _ORIGINAL: positions, **parameters}
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    require(
        kind in _SCALINGS, f"{key} is of the type {kind!r}, and only {', '.join(_SCALINGS)} are supported."
    )
    part = rope["partial_rotary_factor"]
    require(part in (None, 1), f"partial_rotary_factor is {part!r}, and only 1 is supported.")
    if kind == "yarn":
        rope |= _yarn_defaults(rope, key=key, positions=positions)
    missing = [name for name in _SCALINGS[kind].values() if name not in rope]
    require(not missing, f"{key} lacks {', '.join(missing)}. Copy the config again.")
    return {
        "rope.theta": rope["rope_theta"],
        "rope.scaling": None if kind == "default" else kind,
        **{f"rope.{ours}": rope[theirs] for ours, theirs in _SCALINGS[kind].items()},
    }


def _yarn_defaults(rope: Json, *, key: str, positions: Any) -> Json:
    numbers = [positions, *(rope.get(name) or 1 for name in ("factor", "mscale", "mscale_all_dim"))]
    require(
        all(isinstance(number, int | float) and number > 0 for number in (*numbers, rope[_ORIGINAL])),
        f"The lengths and factors of {key} must be numbers above 0.",
    )
    factor = rope.get("factor") or positions / rope[_ORIGINAL]
    amplitude = rope.get("attention_factor")
    if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = yarn_amplitude(factor, rope["mscale"]) / yarn_amplitude(factor, rope["mscale_all_dim"])
    return {
        "factor": factor,
        "attention_factor": amplitude,
        "beta_slow": rope.get("beta_slow") or Rotary.beta_slow,
        "beta_fast": rope.get("beta_fast") or Rotary.beta_fast,
        "truncate": rope.get("truncate", Rotary.truncate),
    }


def _scaling(rope: Rotary) -> dict[str, Any]:
    kind = rope.scaling or "default"
    values = {theirs: getattr(rope, ours) for ours, theirs in _SCALINGS[kind].items()}
    return {key: value for key, value in values.items() if value is not None} | {"rope_type": kind}


def _parameters(rope: Rotary) -> Json:
    return _scaling(rope) | {"rope_theta": rope.theta}
