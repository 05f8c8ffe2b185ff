"""Draws a draft from a drafter's logits, through the row's own stages and with the noise that the target will use.

So the nearer the drafter's distribution is to the target's, the likelier the two are to draw the same token. The
stages see the sampler's state from before the first draft.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxinfer.engine.addressing import Upcoming
from jaxinfer.engine.compiled import RANK, Program, Shape
from jaxinfer.engine.sampler import OPTIONS, Sampler, SamplerState
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.sampling import State, stages
from jaxinfer.sampling.chain import Mask
from jaxinfer.sampling.ranking import best
from jaxinfer.sampling.schedule import Schedule
from jaxinfer.sampling.stages import Logits
from jaxinfer.sampling.state import gather, uniforms


class Guesser:
    def __init__(self, mesh: Mesh, hardware: Hardware, sampler: Sampler) -> None:
        self._sampler, options = sampler, OPTIONS.get(hardware.platform)
        self._take_best = Program(mesh, _take_best, RANK, RANK, donate=(0,), options=options)
        self._draw = Program(mesh, _draw, RANK, RANK, donate=(0,), options=options)

    def guess(
        self,
        sampler_state: SamplerState,
        logits: Logits,
        slots: Any,
        mask: Mask | None,
        schedule: Schedule,
        number: Any,
    ) -> SamplerState:
        """As `Sampler.sample`, but the token only becomes each row's draft of this `number`, counted from 1."""
        state, upcoming = sampler_state
        if not schedule.draws and mask is None:
            return SamplerState(state, self._take_best(upcoming, logits, slots, number))
        candidates, _ = self._sampler.final_logits(sampler_state, logits, slots, mask, schedule)
        return SamplerState(state, self._draw(upcoming, candidates.logits, slots, number, state))

    def shapes(self, sampler_state: SamplerState, logits: Any, slots: Any) -> Iterator[Shape]:
        args = sampler_state.upcoming, logits, slots, slots
        yield Shape(f"greedy draft, {slots.shape[0]} rows", self._take_best, args)
        yield Shape(f"drawn draft, {slots.shape[0]} rows", self._draw, (*args, sampler_state.state))


def _take_best(upcoming: Upcoming, logits: Logits, slots: Int[Array, " rows"], number: Array) -> Upcoming:
    return _with_drafts(upcoming, slots, number, best(logits), logits.shape[1])


def _draw(upcoming: Upcoming, logits: Logits, slots: Int[Array, " rows"], number: Array, state: State) -> Upcoming:
    rows = gather(state, slots)
    noise = uniforms(rows._replace(length=rows.length + number - 1), logits.shape[1]).draw
    return _with_drafts(upcoming, slots, number, stages.choose(logits, noise, rows.ints.greedy > 0)[0], logits.shape[1])


def _with_drafts(upcoming: Upcoming, slots: Array, number: Array, drafts: Array, vocab_size: int) -> Upcoming:
    """Logits that are not numbers may give any id. Slot -1 is the spare."""
    return upcoming._replace(tokens=upcoming.tokens.at[slots, number].set(jnp.clip(drafts, 0, vocab_size - 1)))
