"""The owner of all device memory."""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxinfer import sampling
from jaxinfer.engine.params import Params
from jaxinfer.engine.step import RANK, WHOLE, Step
from jaxinfer.parallel.mesh import DATA

Method = TypeVar("Method", bound=Callable[..., Any])


def _command(method: Method) -> Method:
    @wraps(method)
    def relayed(runner: "Runner", *arrays: np.ndarray | None) -> Any:
        if runner.relay:
            runner.relay(method.__name__, arrays)
        return method(runner, *arrays)

    return cast(Method, relayed)


class Runner:
    """Each command takes NumPy arrays, starts work on the devices and returns without waiting for it.

    Commands are all that changes the state, so on several hosts it is enough that every runner gets the same ones.
    An array given to a command may still be read after it returns, and must not be changed.
    """

    def __init__(self, step: Step, params: Params) -> None:
        self.step, self.params = step, params
        self.cache, self.draws = step.allocate()
        self.relay: Callable[..., None] | None = None  # passes each command on to the other hosts
        self._logits: jax.Array | None = None
        self._images: OrderedDict[bytes, jax.Array] = OrderedDict()
        self._masks: dict[int, jax.Array] = {}
        self._settings_tree = jax.tree.structure(self.draws.state.settings)
        self._several_hosts = step.mesh.is_multi_process

    @_command
    def admit(self, slot: np.ndarray, prompt: np.ndarray, *settings: np.ndarray) -> None:
        """`settings` are the leaves of a `sampling.Settings`."""
        padded = np.zeros(self.step.sizes.max_model_len, np.int32)
        padded[: len(prompt)] = prompt
        whole = self._put((jax.tree.unflatten(self._settings_tree, settings), padded, np.int32(len(prompt))), WHOLE)
        self.draws = self.step.admit(self.draws, self._put(slot), *whole)

    @_command
    def set_pages(self, slot: np.ndarray, pages: np.ndarray) -> None:
        padded = self._put(np.pad(pages, (0, self.step.sizes.pages_per_seq - len(pages))), WHOLE)
        self.cache = self.cache._replace(table=self.step.set_pages(self.cache.table, self._put(slot), padded))

    @_command
    def splice(self, digest: np.ndarray, pixels: np.ndarray, sources: np.ndarray) -> None:
        """Leave an image's embeddings for the next forward pass. They are kept while its chunks may still come."""
        key = digest.tobytes()
        if key not in self._images:
            self._images[key] = self.step.see(self.params["vision"], self._put(pixels, WHOLE))
        self._images.move_to_end(key)
        hidden = self.step.splice(self.cache.hidden, self._images[key], self._put(sources))
        self.cache = self.cache._replace(hidden=hidden)
        if len(self._images) > 2 * self.step.mesh.shape[DATA]:
            self._images.popitem(last=False)

    @_command
    def forward(self, packed: np.ndarray) -> None:
        self.cache = self.step.forward(self.params, self.cache, self.draws.last, self._put(packed))

    @_command
    def trace(self, packed: np.ndarray) -> list[Any]:
        """As `forward`, and returns what `Step.trace` saw."""
        self.cache, seen = self.step.trace(self.params, self.cache, self.draws.last, self._put(packed))
        return seen

    @_command
    def head(self, rows: np.ndarray) -> None:
        self._logits = self.step.head(self._ends, self.cache.hidden, self._put(rows))

    @_command
    def sample(self, slots: np.ndarray, mask: np.ndarray | None) -> sampling.Sampled:
        """Draw from the logits of the last `head`."""
        allowed = self._everything(len(slots)) if mask is None else self._place(mask, RANK)
        self.draws, sampled = self.step.sample(self.draws, self._logits, self._put(slots), allowed)
        for part in (sampled.token, sampled.status):
            part.copy_to_host_async()
        return sampled

    @_command
    def score(self, rows: np.ndarray, targets: np.ndarray) -> tuple[jax.Array, jax.Array, jax.Array]:
        return self.step.score(self._ends, self.cache.hidden, *self._put((rows, targets)))

    @_command
    def logits(self, rows: np.ndarray) -> jax.Array:
        return self.step.gather(self.step.head(self._ends, self.cache.hidden, self._put(rows)))

    def full_mask(self, rows: int) -> np.ndarray:
        return np.full((rows, -(-self.step.blueprint.config.vocab_size // 32)), -1, np.int32)

    def replace_params(self, params: Params) -> None:
        self.params = params
        self._images.clear()

    def close(self) -> None:
        """Let go of every array. Weights that the user still holds stay valid."""
        del self.cache, self.draws
        self.params, self._logits, self._masks = {}, None, {}
        self._images.clear()

    @property
    def _ends(self) -> Params:
        return {"embed": self.params["embed"], "head": self.params["head"]}

    def _everything(self, rows: int) -> jax.Array:
        """The mask that forbids nothing. It stays on the device."""
        if rows not in self._masks:
            self._masks[rows] = self._place(self.full_mask(rows), RANK)
        return self._masks[rows]

    def _put(self, tree: Any, spec: jax.P = RANK) -> Any:
        """A single host hands NumPy arrays straight to `jit`, which is quicker than placing them first."""
        return jax.tree.map(lambda x: self._place(np.asarray(x), spec), tree) if self._several_hosts else tree

    def _place(self, array: np.ndarray, spec: jax.P) -> jax.Array:
        # Not `device_put`, which would compare the array across hosts.
        return jax.make_array_from_callback(array.shape, NamedSharding(self.step.mesh, spec), array.__getitem__)


COMMANDS = frozenset(name for name, member in vars(Runner).items() if hasattr(member, "__wrapped__"))
