"""The `flax.nnx` modules that a decoder is made of. They run inside `shard_map`, so each sees one device's share."""

from jaxinfer.layers.scope import Lazy

__all__ = ["Lazy"]
