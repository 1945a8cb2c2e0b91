"""Sequence parallelism in attention: the devices trade their parts of the length for parts of the heads."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from meshloom.mesh.layout import ATTENTION_HEADS, Layout


@dataclass(frozen=True)
class Spread:
    """Heads that do not divide are padded here. The partitioner would gather them all to do that."""

    layout: Layout
    heads: int

    def split(self, x: jax.Array, *, axis: int) -> jax.Array:
        """An array of [batch, seq, heads, head], or with `axis` 1, of [batch, heads, seq, head]."""
        names = "batch seq heads head" if axis == 2 else "batch heads seq head"
        return self._constrain(self.layout.constrain(self.padded(x, axis=axis), names), axis)

    def joined(self, x: jax.Array) -> jax.Array:
        """The reverse, for [batch, seq, heads, head]."""
        x = self.layout.constrain(self._constrain(x, 2), "batch seq heads head")
        groups = self.layout.ways("heads")
        real = x.reshape(*x.shape[:2], groups, -1, x.shape[3])[:, :, :, : self.heads // groups]
        return real.reshape(*x.shape[:2], self.heads, x.shape[3])

    def padded(self, x: jax.Array, *, axis: int) -> jax.Array:
        groups = self.layout.ways("heads")
        if not (more := -(self.heads // groups) % (self.layout.ways(ATTENTION_HEADS) // groups)):
            return x
        before = x.shape[:axis]
        after = x.shape[axis + 1 :]
        widths = [(0, more if number == axis + 1 else 0) for number in range(x.ndim + 1)]
        return jnp.pad(x.reshape(*before, groups, -1, *after), widths).reshape(*before, -1, *after)

    def _constrain(self, x: jax.Array, axis: int) -> jax.Array:
        return self.layout.constrain(x, ["batch", *["_"] * (axis - 1), ATTENTION_HEADS])
