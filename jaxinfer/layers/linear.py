"""A linear layer, and the three ways to place one on the devices."""

from collections.abc import Mapping

from flax import nnx
from jax.sharding import PartitionSpec as P
from jaxinfer_convert.tensor import Tensor
from jaxtyping import Array, Float

from jaxinfer.kernels import Kernels
from jaxinfer.layers.scope import Scope
from jaxinfer.layers.sharding import Split, arrange
from jaxinfer.parallel.mesh import MODEL


class Linear(nnx.Module):
    def __init__(self, kernels: Kernels, weight: nnx.Param, bias: nnx.Param | None) -> None:
        self.kernels = kernels
        self.weight = weight  # [out, in]
        self.bias = bias

    @classmethod
    def replicated(cls, scope: Scope, inputs: int, outputs: int, bias: bool) -> "Linear":
        weight = scope.param(scope.take("weight", outputs, inputs), "matrix", P(None, None))
        linear = cls(scope.kernels, weight, scope.float32(scope.take("bias", outputs)) if bias else None)
        scope.note(linear, {"weight": None})
        return linear

    @classmethod
    def split_outputs(cls, scope: Scope, inputs: int, outputs: Mapping[str, Split], bias: bool) -> "Linear":
        """Fuse the named projections of one input. Each device computes its share of each, one after the other."""

        def fused(kind: str, *rest: int) -> Tensor:
            parts = [(scope.take(f"{name}.{kind}", split.size, *rest), split) for name, split in outputs.items()]
            return arrange(parts, axis=0)

        weight = scope.param(fused("weight", inputs), "matrix", P(MODEL, None))
        linear = cls(scope.kernels, weight, scope.float32(fused("bias"), P(MODEL)) if bias else None)
        scope.note(linear, {f"{name}.weight": split for name, split in outputs.items()})
        return linear

    @classmethod
    def split_inputs(cls, scope: Scope, inputs: Split, outputs: int, bias: bool) -> "Linear":
        """Each device has a share of the inputs, and computes one term of a sum that the caller completes."""
        matrix = arrange([(scope.take("weight", outputs, inputs.size), inputs)], axis=1)
        weight = scope.param(matrix, "matrix", P(None, MODEL))
        first = Split.to_first(outputs, scope.shards.count)
        once = scope.float32(arrange([(scope.take("bias", outputs), first)], axis=0), P(MODEL)) if bias else None
        linear = cls(scope.kernels, weight, once)
        scope.note(linear, {"weight": None}, inputs)
        return linear

    def __call__(self, x: Float[Array, "tokens inputs"]) -> Float[Array, "tokens outputs"]:
        y = self.kernels.linear(x, self.weight.get_value())
        return y if self.bias is None else (y + self.bias[...]).astype(y.dtype)
