"""The owner of all device memory."""

from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jaxinfer import sampling
from jaxinfer.engine.adapters.device import DeviceSlots, with_slots
from jaxinfer.engine.compiled import RANK, WHOLE, place, put
from jaxinfer.engine.drafter import Arrays
from jaxinfer.engine.forward import Cache
from jaxinfer.engine.inputs import DraftOrder
from jaxinfer.engine.masks import full_mask
from jaxinfer.engine.params import Params, head_params
from jaxinfer.engine.programs import Programs
from jaxinfer.engine.sampler import SamplerState
from jaxinfer.engine.vision import Shown
from jaxinfer.parallel.mesh import DATA
from jaxinfer.sampling.schedule import Schedule, merge
from jaxinfer.sampling.state import History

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

    cache: Cache
    sampler_state: SamplerState
    drafter_arrays: Any

    def __init__(self, programs: Programs, params: Params, draft_params: Params | None = None) -> None:
        self.programs, self.params = programs, params
        self._draft_params = draft_params or {}
        self._allocate()
        self.asleep = False
        adapters = programs.engine_config.adapters
        self._adapters = DeviceSlots(adapters, programs.mesh) if adapters else None
        self._packed = np.zeros(0, np.int32)  # the inputs of the last forward pass
        self.relay: Callable[..., None] | None = None  # passes each command on to the other hosts
        self._logits: jax.Array | None = None
        self._images: OrderedDict[bytes, jax.Array] = OrderedDict()  # embeddings, by digest
        self._shown: Shown | None = None  # for the next forward pass
        self._with_grids: set[tuple[int, int]] = set()  # ranks and slots
        self._masks: dict[int, jax.Array] = {}
        self._settings_tree = jax.tree.structure(self.sampler_state.state.settings)
        self.ranks: int = programs.mesh.shape[DATA]
        slots = programs.sizes.max_num_seqs + 1
        self._schedules = [[Schedule()] * slots for _ in range(self.ranks)]  # what each slot needs of the sampler
        self._on_cpu = programs.mesh.devices.flat[0].platform == "cpu"

    @_command
    def admit(
        self, slot: np.ndarray, tokens: np.ndarray, prompt_length: np.ndarray, feedback: np.ndarray, *leaves: np.ndarray
    ) -> None:
        """Fill a slot of the sampler. `leaves` are those of a `sampling.Settings`."""
        padded = np.zeros(self.programs.sizes.max_model_len, np.int32)
        padded[: len(tokens)] = tokens
        history = History(padded, np.array([prompt_length, len(tokens)], np.int32), feedback)
        settings = jax.tree.unflatten(self._settings_tree, leaves)
        inputs = self._put(slot), *self._put((settings, history), WHOLE)
        self.sampler_state = self.programs.sampler.admit(self.sampler_state, *inputs)
        for schedules, index in zip(self._schedules, slot.tolist(), strict=True):
            schedules[index] = Schedule.of(settings)

    @_command
    def feedback(self, slot: np.ndarray) -> jax.Array:
        """For a later `admit`, with a row for each rank."""
        return self.programs.sampler.feedback(self.sampler_state, self._put(slot))

    @_command
    def set_pages(self, slot: np.ndarray, blocks: np.ndarray) -> None:
        """Start a slot's page tables. `blocks` has a row for each page."""
        padded = np.pad(blocks, ((0, self.programs.sizes.pages_per_seq - len(blocks)), (0, 0)))
        tables = self.programs.set_pages(self.cache.tables, self._put(slot), self._put(padded, WHOLE))
        self.cache = self.cache._replace(tables=tables)

    @_command
    def load_adapter(self, slot: np.ndarray, *factors: np.ndarray | None) -> None:
        """Steps that are already launched still see what the slot held before."""
        assert self._adapters
        self._adapters.fill(slot, factors)

    @_command
    def copy_state(self, rows: np.ndarray) -> None:
        """From the first of these rows of every recurrent state to the second."""
        paged = self.programs.sizes.groups.pools
        states = self.programs.copy_state(self.cache.pools[paged:], self._put(rows))
        self.cache = self.cache._replace(pools=self.cache.pools[:paged] + states)

    @_command
    def set_grids(self, slot: np.ndarray, grids: np.ndarray) -> None:
        """Tell M-RoPE where a slot's images are."""
        table = self.programs.vision.set_grids(self.cache.grids, self._put(slot), self._put(grids, WHOLE))
        self.cache = self.cache._replace(grids=table)
        slots = set(enumerate(slot.tolist()))
        self._with_grids = self._with_grids | slots if grids.any() else self._with_grids - slots

    @_command
    def splice(self, digest: np.ndarray, pixels: np.ndarray | None, run: np.ndarray, keep: np.ndarray) -> None:
        """Leave some of an image's embeddings for the next forward pass, and perhaps `keep` all for a later chunk.

        `run` has the first row, the first of the image's tokens and their count. Without `pixels`, they were kept.
        """
        vision, key = self.programs.vision, digest.tobytes()
        embeddings = self._images.pop(key) if pixels is None else vision.tower(self.params["vision"], pixels)
        self._shown = vision.splice(self._shown or vision.blank(), embeddings, self._put(run))
        if keep:
            self._images[key] = embeddings
        if len(self._images) > 2 * self.ranks:
            self._images.popitem(last=False)

    @_command
    def draft(self, *order: Any) -> None:
        """Leave drafts for the next forward pass. The arguments are the fields of a `DraftOrder`."""
        assert self.programs.drafter
        slots = DraftOrder(*order).slots
        schedule = self._schedule(slots)
        mask = self._everything(len(slots)) if schedule.masks else None
        self._take_back(self.programs.drafter.draft(self._lend(), DraftOrder(*order), schedule, mask))

    @_command
    def drafts(self, slots: np.ndarray) -> jax.Array:
        """Those that the next forward pass will check, for the constraints to follow."""
        drafts = self.programs.verifier.drafts(self.sampler_state.upcoming, self._put(slots))
        drafts.copy_to_host_async()
        return drafts

    @_command
    def forward(self, packed: np.ndarray) -> None:
        self._packed, shown, self._shown = packed, self._shown, None
        forward = self.programs.forward_for(packed, shown)
        self.cache = forward(self._with_adapters(), self.cache, self.sampler_state.upcoming, self._put(packed))

    @_command
    def trace(self, packed: np.ndarray) -> list[Any]:
        """As `forward`, and returns what `Programs.trace` saw."""
        self._packed, shown, self._shown = packed, self._shown, None
        inputs = self._with_adapters(), self.cache, self.sampler_state.upcoming, self._put(packed)
        self.cache, seen = self.programs.trace(*inputs, shown)
        return seen

    @_command
    def head(self, rows: np.ndarray) -> None:
        self._logits = self._head(rows)

    @_command
    def sample(self, slots: np.ndarray, masks: np.ndarray | None, drafts: np.ndarray | None) -> list[sampling.Sampled]:
        """Draw from the logits of the last `head`: a token for each row, and one more for each draft that it matches.

        `drafts` counts each row's, if any has some. `masks` has a mask for each of those draws.
        """
        assert self._logits is not None
        schedule, verifier, live_slots = self._schedule(slots), self.programs.verifier, self._put(slots)
        unmasked = self._everything(len(slots)) if schedule.masks else None

        def mask(number: int) -> jax.Array | None:
            return unmasked if masks is None else place(self.programs.mesh, masks[number])

        if drafts is None:
            return [self._draw(self._logits, live_slots, mask(0), schedule)]
        by_position = verifier.split(self._logits, live_slots)
        results = [self._draw(by_position[0], live_slots, mask(0), schedule)]
        for number in range(1, drafts.max() + 1):
            draft = np.where(drafts >= number, number, 0).astype(np.int32)
            live_slots = verifier.still_right(self.sampler_state.upcoming, live_slots, self._put(draft))
            results.append(self._draw(by_position[number], live_slots, mask(number), schedule))
        return results

    @_command
    def follow(self, slots: np.ndarray | None) -> jax.Array | None:
        """Show the drafter the step that has just been sampled, for these slots. Returns a lookup's next guesses."""
        assert self.programs.drafter
        arrays, guesses = self.programs.drafter.follow(self._lend(), self._packed, slots)
        self._take_back(arrays)
        return guesses

    @_command
    def score(self, rows: np.ndarray, targets: np.ndarray) -> tuple[jax.Array, ...]:
        return self.programs.sampler.logprobs(self._head(rows), place(self.programs.mesh, targets))

    @_command
    def logits(self, rows: np.ndarray) -> jax.Array:
        return self.programs.gather(self._head(rows))

    @_command
    def pool(self, segments: np.ndarray) -> jax.Array:
        """Sums of the last forward pass's final states. `segments` says, for each of its rows, which sum it joins."""
        return self.programs.pool(self.params["head"], self.cache.hidden, self._put(segments))

    @_command
    def score_labels(self, rows: np.ndarray, labels: np.ndarray) -> jax.Array:
        """For each of these rows of the last forward pass, the logprobs of its `labels` as the next token."""
        return self.programs.label_logprobs(self._head(rows), self._put(labels))

    @_command
    def expert_counts(self) -> jax.Array:
        """Every rank's, up to the last forward pass."""
        counts = self.programs.gather(self.cache.expert_counts)
        counts.copy_to_host_async()
        return counts

    @_command
    def sleep(self) -> None:
        """Free all but the weights, and wait until that is done. No sequence may be running."""
        if not self.asleep:
            jax.block_until_ready((self.cache, self.sampler_state, self.drafter_arrays))
            self._expert_counts = self.cache.expert_counts  # they are read as differences, so they must go on
            self.cache = self.cache._replace(expert_counts=None)
            self._free()
            self.asleep = True

    @_command
    def wake(self) -> None:
        """Allocate it all again, blank, and wait for that. If it fails, nothing is kept."""
        if self.asleep:
            try:
                self._allocate()
                jax.block_until_ready((self.cache, self.sampler_state, self.drafter_arrays))
            except Exception:
                self._free()
                raise
            self.cache, self.asleep = self.cache._replace(expert_counts=self._expert_counts), False

    def has_seen(self, digest: bytes) -> bool:
        return digest in self._images

    def has_grids(self, rank: int, slot: int) -> bool:
        return (rank, slot) in self._with_grids

    def announce_compilation(self) -> None:
        """Have the other hosts compile every shape now, as this one is about to."""
        if self.relay:
            self.relay("compile")

    def change_params(self, change: Callable[[Params], None]) -> None:
        self._images.clear()
        change(self.params)

    def close(self) -> None:
        """Let go of every array. Weights that the user still holds stay valid."""
        del self.cache, self.sampler_state, self.drafter_arrays
        self.params, self._draft_params, self._logits, self._masks = {}, {}, None, {}
        self._adapters = None
        self._images.clear()

    def _allocate(self) -> None:
        drafter = self.programs.drafter
        self.cache, self.sampler_state = self.programs.allocate()
        self.drafter_arrays = drafter.allocate(self._draft_params) if drafter else None

    def _free(self) -> None:
        """Deleting does not wait for the last reference, which a traceback may hold."""
        weights = {id(array) for array in jax.tree.leaves(self._draft_params)}
        for array in jax.tree.leaves((self.cache, self.sampler_state, self.drafter_arrays)):
            if id(array) not in weights:
                array.delete()
        self._logits, self._masks = None, {}
        self._images.clear()

    def _with_adapters(self) -> Params:
        return with_slots(self.params, self._adapters.arrays) if self._adapters else self.params

    def _lend(self) -> Arrays:
        return Arrays(self.params, self.cache, self.sampler_state, self.drafter_arrays)

    def _take_back(self, arrays: Arrays) -> None:
        _, self.cache, self.sampler_state, self.drafter_arrays = arrays

    def _head(self, rows: np.ndarray) -> jax.Array:
        return self.programs.head(head_params(self.params), self.cache.hidden, self._put(rows))

    def _draw(self, logits: jax.Array, slots: Any, mask: jax.Array | None, schedule: Schedule) -> sampling.Sampled:
        self.sampler_state, sampled = self.programs.sampler.sample(self.sampler_state, logits, slots, mask, schedule)
        if not self._on_cpu:  # a CPU has nothing to copy, and asking takes 0.1 ms
            sampled.token.copy_to_host_async()
            sampled.status.copy_to_host_async()
        return sampled

    def _schedule(self, slots: np.ndarray) -> Schedule:
        """All data ranks run the same programs."""
        ranks = zip(self._schedules, slots.reshape(len(self._schedules), -1).tolist(), strict=True)
        return merge(frozenset({schedules[slot] for schedules, own in ranks for slot in own if slot >= 0}))

    def _everything(self, rows: int) -> jax.Array:
        """The mask that forbids nothing. It stays on the device."""
        if rows not in self._masks:
            self._masks[rows] = place(
                self.programs.mesh, full_mask(self.programs.engine_config.model_config.vocab_size, rows)
            )
        return self._masks[rows]

    def _put(self, tree: Any, spec: jax.P = RANK) -> Any:
        return put(self.programs.mesh, tree, spec)


COMMANDS = frozenset(name for name, member in vars(Runner).items() if hasattr(member, "__wrapped__"))
