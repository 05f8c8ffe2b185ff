"""What a layer is told about a step's tokens, besides their hidden states. It is computed once for all layers."""

from typing import NamedTuple, Self

from jaxtyping import Array, Bool, Float, Int

from jaxinfer.kernels.attention.layout import Layout
from jaxinfer.kernels.recurrence.state import Chunks
from jaxinfer.layers.rope import Rotation


class Spans(NamedTuple):
    """Which tokens are whose. `Layout` explains each field."""

    positions: Int[Array, " tokens"]
    starts: Int[Array, " seqs+1"]
    lengths: Int[Array, " seqs"]
    seqs: Int[Array, "1"]
    slots: Int[Array, " seqs"] | None = None  # only for a model with recurrent layers


class PageTable(NamedTuple):
    pages: Int[Array, "seqs pages"]
    cache_indices: Int[Array, " tokens"]


class Batch(NamedTuple):
    spans: Spans
    tables: tuple[PageTable, ...]  # of every cache group; a layer is shown only its own
    rotation: Rotation
    sliding_rotation: Rotation | None  # for the sliding layers, if their RoPE differs
    layer_inputs: tuple[Float[Array, "tokens size"], ...] = ()  # one for each layer, if the model has them
    image_ends: Int[Array, " tokens"] | None = None  # as in `Layout`
    adapters: Int[Array, " tokens"] | None = None  # each token's slot, if the engine has any

    def through(self, table: int, layer: int = 0) -> Self:
        """A layer's view. It does not tell which table that is, so layers that are alike can share an executable."""
        return self._replace(tables=(self.tables[table],), layer_inputs=self.layer_inputs[layer : layer + 1])

    @property
    def layout(self) -> Layout:
        (table,), spans = self.tables, self.spans
        places = spans.positions, table.cache_indices, spans.starts, spans.lengths, table.pages
        return Layout(*places, spans.seqs, self.image_ends)

    @property
    def chunks(self) -> Chunks:
        """A recurrent layer's counterpart of `layout`."""
        spans = self.spans
        assert spans.slots is not None
        return Chunks(spans.positions, spans.starts, spans.lengths, spans.slots)

    @property
    def live(self) -> Bool[Array, " tokens"]:
        """False for padding."""
        return self.layout.live
