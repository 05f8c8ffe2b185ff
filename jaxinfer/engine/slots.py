"""Moves sequences into and out of the device's slots, as the scheduler has decided."""

import jax
import numpy as np

from jaxinfer.cache.manager import TableUpdates
from jaxinfer.cache.snapshots import Copy
from jaxinfer.engine.images import grids_of
from jaxinfer.engine.inputs import on_rank
from jaxinfer.engine.runner import Runner
from jaxinfer.engine.scheduler import Work


def hand_over_slots(runner: Runner, rank: int, work: Work, updates: TableUpdates) -> None:
    """A sampler's state follows from its settings and tokens, but for its feedback, which is saved."""

    def on_this_rank(slot: int) -> np.ndarray:
        return on_rank(rank, runner.ranks, [slot], elsewhere=runner.programs.sizes.max_num_seqs)  # the spare

    for sequence, slot in work.preempted.items():
        sequence.saved_feedback = runner.feedback(on_this_rank(slot))
    for sequence in work.admitted:
        if sequence.settings is not None:
            saved = sequence.saved_feedback
            feedback = np.zeros(2, np.float32) if saved is None else np.asarray(saved)[rank]
            tokens, prompt_length = np.array(sequence.tokens, np.int32), np.array(sequence.prompt_length, np.int32)
            slot_input = on_this_rank(sequence.memory.slot)
            runner.admit(slot_input, tokens, prompt_length, feedback, *jax.tree.leaves(sequence.settings))
    vision = runner.programs.engine_config.model_config.vision
    for sequence in work.admitted:
        if vision and vision.rope_axes and (sequence.request.images or runner.has_grids(rank, sequence.memory.slot)):
            runner.set_grids(on_this_rank(sequence.memory.slot), grids_of(sequence, vision))
    for slot, pages in updates.prefixes.items():
        runner.set_pages(on_this_rank(slot), np.array(pages, np.int32))
    for copy in updates.restores:
        copy_state(runner, rank, copy)


def copy_state(runner: Runner, rank: int, copy: Copy) -> None:
    runner.copy_state(on_rank(rank, runner.ranks, copy, elsewhere=runner.programs.sizes.max_num_seqs))
