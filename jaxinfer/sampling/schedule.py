"""Which of the sampler's programs a batch needs, and in what order. On the host; no JAX.

The host decides this because a GPU cannot branch by itself: at each `lax.cond`, the host would wait for the device.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from jaxinfer.sampling.settings import FINALISTS, IntSettings, Op, Settings

# Stages that cost next to nothing beside another are compiled with it, and run in its turn.
_SHARED_TURNS = {
    Op.TOP_K_THEN_TOP_P: Op.TOP_K,
    Op.DEEP_TOP_K: Op.TOP_P,
    Op.MIN_P_WITH_MIN_KEEP: Op.TOP_P,
    Op.MIROSTAT_2: Op.TOP_P,
}
TURNS = tuple(op for op in Op if op not in _SHARED_TURNS and op != Op.END)
OPENING_TURN = Op.TEMPERATURE  # part of the first program, since it is usually a row's first stage
TURNS_AFTER_TOP_K = (Op.MIN_P, Op.XTC, Op.TEMPERATURE)  # that the draw from the finalists runs, in this order

Turns = tuple[int, ...]


def stages_of(turn: Op) -> list[Op]:
    """Those that this turn can run."""
    return [op for op in Op if _SHARED_TURNS.get(op, op) == turn]


class Schedule(NamedTuple):
    """What a request needs, or a batch. The default is to take the best token and no more."""

    turns: Turns = ()  # after the opening one
    draws: bool = False
    masks: bool = False  # has a bias or `min_tokens`
    adaptive: bool = False
    logprobs: bool = False
    before_finalists: Turns | None = ()  # the turns that need every token, if a few of the best will do for the rest

    @property
    def has_finalists(self) -> bool:
        return self.before_finalists is not None and Op.TOP_K in self.turns

    @classmethod
    def of(cls, settings: Settings) -> "Schedule":
        ints = IntSettings(*settings.ints.tolist())
        turns = [int(_SHARED_TURNS.get(op, op)) for op in settings.program.tolist() if op != Op.END]
        return cls(
            turns=tuple(turns[1:] if turns[:1] == [OPENING_TURN] else turns),
            draws=bool(turns) or not ints.greedy,
            masks=bool(ints.biased or ints.min_tokens),
            adaptive=bool(ints.adaptive),
            logprobs=bool(ints.logprobs),
            before_finalists=_before_finalists(turns, ints),
        )


def _before_finalists(turns: list[int], ints: IntSettings) -> Turns | None:
    early = list(turns)

    def take_last(turn: Op) -> bool:
        if found := early[-1:] == [turn]:
            early.pop()
        return found

    for turn in reversed(TURNS_AFTER_TOP_K):
        take_last(turn)
    if take_last(Op.TOP_K) and ints.top_k <= FINALISTS and not ints.adaptive:
        take_last(Op.TEMPERATURE)
        return tuple(early)
    return tuple(turns) if ints.greedy else None


@lru_cache(maxsize=256)
def merge(schedules: frozenset[Schedule]) -> Schedule:
    early = [each.before_finalists for each in schedules if each.before_finalists is not None]
    return Schedule(
        turns=_interleaved(each.turns for each in schedules),
        draws=any(each.draws for each in schedules),
        masks=any(each.masks for each in schedules),
        adaptive=any(each.adaptive for each in schedules),
        logprobs=any(each.logprobs for each in schedules),
        before_finalists=_interleaved(early) if len(early) == len(schedules) else None,
    )


def _interleaved(requests: Iterable[Turns]) -> Turns:
    """Each turn is the lowest-numbered one that some request has next, so requests in the default order share all."""
    turns: list[int] = []
    waiting = set(requests) - {()}
    while waiting:
        turns.append(min(own[0] for own in waiting))
        waiting = {own[1:] if own[0] == turns[-1] else own for own in waiting} - {()}
    return tuple(turns)
