"""The one vision tower, with its projector. It is small beside the decoder, so every device has a whole copy.

x, layout = vision.enter(patches)
x = layer(x, layout), for each of vision.layers
embeddings = vision.leave(x, the outputs of the deepstack's layers, patches.places)
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxinfer.layers.activation import ACTIVATIONS, Glu
from jaxinfer.layers.linear import Linear
from jaxinfer.layers.norm import LayerNorm
from jaxinfer.layers.rope import Rope, Rotation
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.vision.attention import MOST_CPU_SCORES, MOST_SCORES, attend_in_windows, attend_to_all
from jaxinfer.layers.vision.config import VisionConfig
from jaxinfer.layers.vision.patches import PADDING, Patches
from jaxinfer.layers.vision.projectors import PROJECTORS, Merger, States, tower_norm

Places = Int[Array, "patches 2"]


class PatchLayout(NamedTuple):
    """What a layer is told about a view, besides its states."""

    windows: Int[Array, " patches"]  # each patch's; 0 in a tower that has none, and `PADDING` for padding
    rotation: Rotation | None


class Vision(nnx.Module):
    def __init__(self, scope: Scope, config: VisionConfig, hidden_size: int) -> None:
        width, patch, frames = config.width, config.patch_size, (config.frames,) if config.frames else ()
        positions = config.class_token + config.position_side**2
        self.patches = scope.float32(scope.take("patches.weight", width, 3, *frames, patch, patch))
        self.patch_bias = scope.float32(scope.take("patches.bias", width)) if config.patch_bias else None
        self.class_token = scope.float32(scope.take("class_token", width)) if config.class_token else None
        self.positions = scope.float32(scope.take("positions.weight", positions, width)) if positions else None
        self.norm = LayerNorm(scope / "norm", width, config.norm_eps) if config.class_token else None
        self.layers = nnx.List([VisionLayer(scope / "layers" / index, config, index) for index in range(config.layers)])
        self.projector = PROJECTORS[config.projector](scope / "projector", config, hidden_size)
        mergers = range(len(config.deepstack))
        self.deepstack = nnx.List([Merger(scope / "deepstack" / n, config, hidden_size, True) for n in mergers])
        self.config = config
        self.kernels = scope.kernels

    def enter(self, patches: Patches) -> tuple[States, PatchLayout]:
        places, x = patches.places, self._embed(patches)
        windows = self._windows(places)
        if self.positions is not None:
            x += self._learnt_positions(self.positions[...][int(self.config.class_token) :], places)
            if self.class_token is not None and self.norm is not None:
                x = self.norm(jnp.concatenate([self.class_token[...] + self.positions[...][:1], x]))
                windows = jnp.pad(windows, (1, 0))
        return x.astype(self.kernels.activation_dtype), PatchLayout(windows, self._rotation(places))

    def leave(self, x: States, earlier: Sequence[States], places: Places) -> Float[Array, "tokens streams*hidden"]:
        """Each token's embedding, then what the deepstack adds to it. Tokens are in reading order."""
        config = self.config
        streams = [self.projector(x[1:] if config.class_token and not config.keep_class else x)]
        streams += [merger(states) for merger, states in zip(self.deepstack, earlier, strict=True)]
        embeddings = jnp.concatenate(streams, axis=1)
        if not config.window:
            return embeddings
        rows, columns = (places[:: config.merge**2] // config.merge).T
        tokens = jnp.where(rows == PADDING, len(rows), rows * (columns.max() + 1) + columns)
        return jnp.zeros_like(embeddings).at[tokens].set(embeddings, mode="drop")

    def _embed(self, patches: Patches) -> States:
        config, size = self.config, self.config.patch_size
        rows, columns = jnp.maximum(patches.places, 0).T
        lines = (rows[:, None] * size + jnp.arange(size)) * (columns.max() + 1) + columns[:, None]
        pixels = patches.lines[lines].reshape(-1, size, size, 3) / np.float32(255)
        pixels = (pixels - np.array(config.mean, np.float32)) / np.array(config.std, np.float32)
        kernel = self.patches[...].sum(axis=2) if config.frames else self.patches[...]
        x = jnp.einsum("pijc,wcij->pw", pixels, kernel, precision="highest")
        return x if self.patch_bias is None else x + self.patch_bias[...]

    def _learnt_positions(self, table: Float[Array, "side*side width"], places: Places) -> States:
        side, places = self.config.position_side, jnp.maximum(places, 0)
        table = table.reshape(side, side, -1)
        if self.config.image_size:
            return table[places[:, 0], places[:, 1]]
        # Bilinear, with the view's corners on the table's.
        exact = places * (side - 1) / jnp.maximum(places.max(axis=0), 1)
        before = jnp.floor(exact).astype(jnp.int32)
        (top, left), (bottom, right) = before.T, jnp.minimum(before + 1, side - 1).T
        down, across = (exact - before).T[:, :, None]
        upper = table[top, left] * (1 - across) + table[top, right] * across
        lower = table[bottom, left] * (1 - across) + table[bottom, right] * across
        return upper * (1 - down) + lower * down

    def _windows(self, places: Places) -> Int[Array, " patches"]:
        side = self.config.window * self.config.merge
        rows, columns = (places // side if side else jnp.zeros_like(places)).T
        return jnp.where(places[:, 0] == PADDING, PADDING, rows * (columns.max() + 1) + columns)

    def _rotation(self, places: Places) -> Rotation | None:
        """The first half of a head's pairs turn by the row, and the second by the column."""
        config = self.config
        if config.rope_theta is None:
            return None
        rope = Rope(config.width // config.heads // 2, config.rope_theta)
        by_row, by_column = rope.rotation(places[:, 0]), rope.rotation(places[:, 1])
        return Rotation(*(jnp.concatenate(halves, axis=-1) for halves in zip(by_row, by_column, strict=True)))


class VisionLayer(nnx.Module):
    def __init__(self, scope: Scope, config: VisionConfig, index: int) -> None:
        width, attention, mlp = config.width, scope / "attention", scope / "mlp"
        self.attention_norm = tower_norm(scope / "attention_norm", config, width)
        if config.fused_qkv:
            self.qkv = Linear.replicated(attention / "qkv", width, 3 * width, bias=True)
        else:
            self.q, self.k, self.v = (Linear.replicated(attention / name, width, width, bias=True) for name in "qkv")
        self.out = Linear.replicated(attention / "out", width, width, bias=True)
        self.mlp_norm = tower_norm(scope / "mlp_norm", config, width)
        self.gate = Linear.replicated(mlp / "gate", width, config.mlp_width, bias=True) if config.gated else None
        self.up = Linear.replicated(mlp / "up", width, config.mlp_width, bias=True)
        self.down = Linear.replicated(mlp / "down", config.mlp_width, width, bias=True)
        self.window_patches = 0 if index in config.full_layers else (config.window * config.merge) ** 2
        self.most_scores = MOST_CPU_SCORES if scope.kernels.native_cpu else MOST_SCORES
        self.config = config

    def __call__(self, x: States, layout: PatchLayout) -> States:
        x += self._attend(self.attention_norm(x), layout)
        y, activation = self.mlp_norm(x), self.config.activation
        if self.gate is None:
            return x + self.down(ACTIVATIONS[activation](self.up(y)))
        return x + self.down(Glu(activation)(self.gate(y), self.up(y)))

    def _attend(self, x: States, layout: PatchLayout) -> States:
        parts = jnp.split(self.qkv(x), 3, axis=1) if self.config.fused_qkv else [self.q(x), self.k(x), self.v(x)]
        q, k, v = (part.reshape(len(x), self.config.heads, -1) for part in parts)
        if layout.rotation:
            q, k = layout.rotation.apply(q), layout.rotation.apply(k)
        if self.window_patches:
            out = attend_in_windows(q, k, v, layout.windows, self.window_patches)
        else:
            out = attend_to_all(q, k, v, layout.windows != PADDING, self.most_scores)
        return self.out(out.reshape(x.shape))
