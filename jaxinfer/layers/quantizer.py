"""Which weights the `quantize` option rounds, and how a quantised weight becomes a parameter."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jaxinfer_convert.quantized.lazy import Kind, as_quantized
from jaxinfer_convert.quantized.rounding import quantize
from jaxinfer_convert.tensor import Tensor

from jaxinfer.errors import InvalidOption

# Routers, norms and the vision tower are small and sensitive. Latent attention uses `kv_up` outside any kernel.
_PROJECTION = re.compile(
    r"layers\.\d+\.((attention|recurrence)\.(q|k|v|z|gate|out|q_down|kv_down)|mlp\.(\w+\.)?(gate|up|down))\.weight"
)


@dataclass(frozen=True)
class Quantizer:
    kind: Kind
    skip: tuple[str, ...]
    head: str  # the tensor that gives the logits, which in a tied model is the embedding table

    def __call__(self, name: str, tensor: Tensor) -> Tensor:
        """The canonical tensor `name` as the model is to hold it. A converted folder's are rounded already."""
        if not (_PROJECTION.fullmatch(name) or name == self.head) or as_quantized(tensor):
            return tensor
        paths = self._paths(name, tensor)
        skipped = [path for path in paths if any(_matches(pattern, path) for pattern in self.skip)]
        if not skipped:
            return quantize(tensor, "int8" if name == self.head else self.kind)  # no later layer dilutes its error
        if name != self.head and (others := [path for path in paths if path not in skipped]):
            both = "they run as one matmul, so skip both or neither"
            raise InvalidOption(f"quantize_skip matches {skipped[0]} but not {others[0]}; {both}")
        return tensor

    def check_patterns(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """A pattern that matches no module of the model is a slip."""
        paths = [path for name, tensor in tensors for path in self._paths(name, tensor)]
        for pattern in self.skip:
            if not any(_matches(pattern, path) for path in paths):
                example = next(path for path in reversed(paths) if ".layers." in path)
                raise InvalidOption(
                    f"quantize_skip={pattern!r} matches no module; use a dotted path such as {example}, "
                    "or a part of one, with * for any text"
                )

    def _paths(self, name: str, tensor: Tensor) -> tuple[str, ...]:
        return (*tensor.paths, "lm_head") if name == self.head else tensor.paths  # a tied head has no tensor to name it


def _matches(pattern: str, path: str) -> bool:
    """Whether `pattern` covers some run of whole names, so that `mlp.gate` does not catch `mlp.gate_proj`."""
    return any(fnmatchcase(path, form.format(pattern)) for form in ("{}", "{}.*", "*.{}", "*.{}.*"))
