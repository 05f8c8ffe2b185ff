"""The sampler's compiled programs, and the order in which a step launches them. None waits for the one before."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, Float

from jaxinfer import sampling
from jaxinfer.engine.addressing import Upcoming
from jaxinfer.engine.compiled import RANK, WHOLE, Program, Shape, abstract, abstract_input, gather_ranks
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.loops import CPU_OPTIONS
from jaxinfer.sampling import LogitsFunction, Sampled, chain, selection
from jaxinfer.sampling.chain import MEASURING_TURNS, Candidates
from jaxinfer.sampling.schedule import TURNS, Schedule, Turns
from jaxinfer.sampling.state import History, Transcripts

OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": CPU_OPTIONS,
    # Timing candidate kernels would take a third of the compilation, and two starts could add up a row differently.
    "gpu": {"xla_gpu_autotune_level": 0},
}


class SamplerState(NamedTuple):
    """What the sampler updates in place."""

    state: sampling.State
    upcoming: Upcoming

    @classmethod
    def initial(cls, slots: int, vocab_size: int, max_len: int, max_drafts: int = 0) -> "SamplerState":
        upcoming = Upcoming(jnp.zeros((slots, 1 + max_drafts), jnp.int32), jnp.zeros(slots, jnp.int32))
        return cls(sampling.initial_state(slots, vocab_size, max_len), upcoming)


class Sampler:
    def __init__(
        self, mesh: Mesh, hardware: Hardware, process: LogitsFunction | None = None, processed_logprobs: bool = False
    ) -> None:
        self._mesh, self._processes, self._processed_logprobs = mesh, process is not None, processed_logprobs
        branch = hardware.platform != "gpu"  # where each branch makes the host wait for the device
        program = partial(Program, mesh, options=OPTIONS.get(hardware.platform))

        self.admit = program(partial(_admit, branch), (RANK, RANK, WHOLE, WHOLE), RANK, donate=(0,))
        self.feedback = program(_feedback, RANK, WHOLE)
        self.logprobs = program(_logprobs, RANK, WHOLE)
        self._final_logprobs = program(_final_logprobs, RANK, WHOLE)
        self._take_best = program(partial(_take_best, process), RANK, (RANK, RANK, RANK, WHOLE), donate=(0, 1))
        self._begin = program(partial(_begin, process), RANK, RANK)
        self._turns: dict[int, Program] = {}
        for turn in TURNS:
            body = chain.measure if turn in MEASURING_TURNS else chain.take_turn
            self._turns[turn] = program(partial(body, turn), RANK, RANK, donate=(1,))
        self._cut = program(partial(chain.cut, branch=branch), RANK, RANK, donate=(0,))
        self._steer = program(chain.steer, RANK, RANK, donate=(1,))
        self._draw = program(_draw, RANK, (RANK, RANK, WHOLE), donate=(0,))
        self._draw_from_finalists = program(_draw_from_finalists, RANK, (RANK, RANK, WHOLE), donate=(0,))
        self._at_first_stage = cache(partial(_at_first_stage, mesh))

    def sample(
        self,
        sampler_state: SamplerState,
        logits: Float[Array, "rows vocab"],
        slots: Any,
        mask: chain.Mask | None,
        schedule: Schedule,
    ) -> tuple[SamplerState, Sampled]:
        """Choose each row's next token. A slot of -1 marks padding. If `schedule.masks`, there must be a mask."""
        if schedule.logprobs and self._processed_logprobs:  # the shortcuts below never hold the final logits
            candidates, unsteered = self.final_logits(sampler_state, logits, slots, mask, schedule)
            sampler_state, tokens, sampled = self._draw(sampler_state, candidates, unsteered)
            reported = self._final_logprobs(sampler_state.state, candidates, tokens)
            return sampler_state, Sampled(sampled.token, sampled.status, *reported)
        state, upcoming = sampler_state
        if schedule.has_finalists:
            if schedule.before_finalists or mask is not None or self._processes:
                candidates = self._take_turns(state, logits, slots, mask, schedule.before_finalists or ())
                candidates = candidates._replace(slots=slots)  # as below: slots from a device would compile it again
            else:
                candidates = Candidates(logits, slots, *self._at_first_stage(len(slots)))
            sampler_state, tokens, sampled = self._draw_from_finalists(sampler_state, candidates)
        elif schedule.draws or mask is not None:
            sampler_state, tokens, sampled = self._draw(
                sampler_state, *self.final_logits(sampler_state, logits, slots, mask, schedule)
            )
        else:
            transcripts, upcoming, tokens, sampled = self._take_best(state.transcripts, upcoming, logits, slots)
            sampler_state = SamplerState(state.with_transcripts(transcripts), upcoming)
        if schedule.logprobs:
            sampled = Sampled(sampled.token, sampled.status, *self.logprobs(logits, tokens)[:3])
        return sampler_state, sampled

    def final_logits(
        self, sampler_state: SamplerState, logits: Array, slots: Any, mask: chain.Mask | None, schedule: Schedule
    ) -> tuple[Candidates, Array]:
        """What to draw from, and for the rows that use adaptive-p, the log-probabilities from before it."""
        candidates = self._take_turns(sampler_state.state, logits, slots, mask, schedule.turns)
        return self._steer(sampler_state.state, candidates) if schedule.adaptive else (candidates, candidates.logits)

    def admit_shape(self, sampler_state: SamplerState) -> Shape:
        """`sampler_state` is abstract, here and below."""
        host = partial(abstract_input, self._mesh)
        settings = jax.tree.map(lambda table: host(WHOLE, table.shape[1:], table.dtype), sampler_state.state.settings)
        tokens = host(WHOLE, sampler_state.state.history.shape[1:])
        history = History(tokens, host(WHOLE, (2,)), host(WHOLE, (2,), jnp.float32))
        return Shape("admit", self.admit, (sampler_state, host(RANK, (1,)), settings, history))

    def logprobs_shape(self, sampler_state: SamplerState, rows: int) -> Shape:
        tokens = self._by_row(rows, (), jnp.int32)
        return Shape(f"logprobs, {rows} rows", self.logprobs, (self._abstract_logits(sampler_state, rows), tokens))

    def shapes(self, sampler_state: SamplerState, rows: int) -> Iterator[Shape]:
        """Every program that chooses tokens, for this many rows on each data rank."""
        state, logits = sampler_state.state, self._abstract_logits(sampler_state, rows)
        slots = abstract_input(self._mesh, RANK, (rows,))
        mask = self._by_row(rows, (-(-logits.shape[1] // 32),), jnp.int32)
        candidates = self._begin.abstract_results(state, logits, slots, None)
        _, cuts = self._turns[MEASURING_TURNS[0]].abstract_results(state, candidates)
        calls = {
            "greedy": (self._take_best, state.transcripts, sampler_state.upcoming, logits, slots),
            "begin": (self._begin, state, logits, slots, None),
            "begin with masks": (self._begin, state, logits, slots, mask),
            **{turn.name.lower(): (self._turns[turn], state, candidates) for turn in TURNS},
            "cut": (self._cut, candidates, cuts),
            "adaptive_p": (self._steer, state, candidates),
            "draw": (self._draw, sampler_state, candidates, logits),
            "finalists": (self._draw_from_finalists, sampler_state, candidates._replace(slots=slots)),
        }
        if self._processed_logprobs:
            calls["processed logprobs"] = (self._final_logprobs, state, candidates, self._by_row(rows, (), jnp.int32))
        for name, (program, *args) in calls.items():
            yield Shape(f"sampler {name}, {rows} rows", program, tuple(args))

    def _take_turns(
        self, state: sampling.State, logits: Array, slots: Any, mask: chain.Mask | None, turns: Turns
    ) -> Candidates:
        candidates = self._begin(state, logits, slots, mask)
        for turn in turns:
            result = self._turns[turn](state, candidates)
            candidates = self._cut(*result) if turn in MEASURING_TURNS else result
        return candidates

    def _abstract_logits(self, sampler_state: SamplerState, rows: int) -> Any:
        return self._by_row(rows, sampler_state.state.settings.bias.shape[1:], jnp.float32)

    def _by_row(self, rows: int, shape: tuple[int, ...], dtype: Any) -> Any:
        return abstract(self._mesh, RANK, abstract_input(self._mesh, RANK, (rows, *shape), dtype))


def _at_first_stage(mesh: Mesh, rows: int) -> list[Array]:
    """`position` and `sound`, for rows that no program has seen. They stay on the device, and save a launch."""
    sharding = NamedSharding(mesh, RANK)
    arrays = np.zeros(rows, np.int32), np.ones(rows, bool)
    return [jax.make_array_from_callback((rows,), sharding, array.__getitem__) for array in arrays]


def _admit(
    branch: bool, sampler_state: SamplerState, slot: Array, settings: sampling.Settings, history: History
) -> SamplerState:
    return sampler_state._replace(state=sampling.admit(sampler_state.state, slot[0], settings, history, branch))


def _feedback(sampler_state: SamplerState, slot: Array) -> Float[Array, "ranks 2"]:
    return gather_ranks(sampler_state.state.feedback[slot])


def _begin(process: LogitsFunction | None, state: sampling.State, logits: Array, slots: Array, mask: Any) -> Candidates:
    return chain.begin(state, selection.processed(process, state.transcripts, logits, slots), slots, mask)


def _take_best(
    process: LogitsFunction | None, transcripts: Transcripts, upcoming: Upcoming, logits: Array, slots: Array
) -> tuple[Any, ...]:
    logits = selection.processed(process, transcripts, logits, slots)
    transcripts, sampled = selection.take_best(transcripts, logits, slots)
    return transcripts, _advanced(upcoming, transcripts, slots, sampled.token), sampled.token, gather_ranks(sampled)


def _draw(sampler_state: SamplerState, candidates: Candidates, unsteered: Array) -> tuple[Any, ...]:
    return _results(sampler_state, candidates.slots, *selection.draw(sampler_state.state, candidates, unsteered))


def _draw_from_finalists(sampler_state: SamplerState, candidates: Candidates) -> tuple[Any, ...]:
    return _results(sampler_state, candidates.slots, *selection.draw_from_finalists(sampler_state.state, candidates))


def _results(
    sampler_state: SamplerState, slots: Array, state: sampling.State, sampled: Sampled
) -> tuple[SamplerState, Array, Sampled]:
    """The new state, this rank's tokens, and all the ranks' results."""
    upcoming = _advanced(sampler_state.upcoming, state.transcripts, slots, sampled.token)
    return SamplerState(state, upcoming), sampled.token, gather_ranks(sampled)


def _advanced(upcoming: Upcoming, transcripts: Transcripts, slots: Array, drawn: Array) -> Upcoming:
    tokens = upcoming.tokens.at[slots, 0].set(drawn)  # slot -1 is the spare
    return Upcoming(tokens, position=transcripts.lengths[:, 1] - 1)


def _final_logprobs(state: sampling.State, candidates: Candidates, tokens: Array) -> tuple[Array, Array, Array]:
    return gather_ranks(selection.final_logprobs(state, candidates, tokens))


def _logprobs(logits: Array, tokens: Array) -> tuple[Array, Array, Array, Array]:
    """What `sampling.logprobs` gives, and each token's place among the likeliest."""
    own = jnp.take_along_axis(logits, tokens[:, None], -1, mode="clip")
    return gather_ranks((*sampling.logprobs(logits, tokens), 1 + (logits > own).sum(-1)))
