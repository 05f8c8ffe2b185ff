"""A request's parameters as arrays of a fixed shape, with its stages as a short program. On the host; no JAX."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling.breakers import Breakers
from jaxinfer.sampling.checks import MAX_STAGES, STAGES
from jaxinfer.sampling.params import SamplingParams
from jaxinfer.sampling.vocabulary import Vocabulary

GREEDY_BELOW = 1e-5
LOGIT_LIMIT = 1e30
SHORTLIST = 128  # ranks that the device looks up directly; a deeper one it has to search for
FINALISTS = 64  # after a top-k of up to this many, the stages that remain need not read the vocabulary
UNBOUNDED = 2**30  # more tokens than any history, and still safe to add to in int32


class Op(IntEnum):
    """A stage of a row's program. Rows wait for the lowest number, so in the default order they share every turn."""

    PENALTIES = 0
    DRY = auto()
    TEMPERATURE = auto()
    DYNAMIC_TEMPERATURE = auto()
    TOP_N_SIGMA = auto()
    TOP_K = auto()  # within the shortlist
    TOP_K_THEN_TOP_P = auto()
    DEEP_TOP_K = auto()
    TYPICAL = auto()
    TOP_P = auto()
    MIN_P = auto()
    MIN_P_WITH_MIN_KEEP = auto()
    XTC = auto()
    MIROSTAT_1 = auto()
    MIROSTAT_2 = auto()
    END = auto()


class FloatSettings(NamedTuple):
    """The names of the entries of `Settings.floats`. Packed, they take one transfer and one gather, not one each."""

    repeat_penalty: Any  # in either spelling
    frequency_penalty: Any
    presence_penalty: Any
    dry_multiplier: Any
    dry_base: Any
    temperature: Any
    dynatemp_range: Any
    dynatemp_exponent: Any
    top_n_sigma: Any
    typical_p: Any
    top_p: Any
    min_p: Any
    xtc_probability: Any
    xtc_threshold: Any
    mirostat_tau: Any
    mirostat_eta: Any
    adaptive_target: Any
    adaptive_decay: Any


class IntSettings(NamedTuple):
    """The names of the entries of `Settings.ints`."""

    key_high: Any
    key_low: Any
    min_tokens: Any
    min_keep: Any
    top_k: Any
    dry_allowed_length: Any
    dry_penalty_last_n: Any
    repeat_window: Any  # of the multiplicative penalty
    additive_window: Any  # of the frequency and presence penalties
    additive_skips_prompt: Any  # this and the rest are 0 or 1
    biased: Any
    greedy: Any
    adaptive: Any
    logprobs: Any


class Settings(NamedTuple):
    """All that the device knows of one request. The arrays may be shared between requests: never write to them."""

    floats: Any  # float32; see FloatSettings
    ints: Any  # int32; see IntSettings
    program: Any  # int32 [MAX_STAGES + 1]: Ops, then at least one END
    bias: Any  # float32 [vocab]
    stop_set: Any  # bool [vocab]
    breakers: Breakers


def prepare(
    params: SamplingParams, choice: int, vocab_size: int, end_ids: Iterable[int], vocabulary: Vocabulary | None
) -> Settings:
    """The settings of one choice of a request. Raises `InvalidRequest` for what does not fit this model."""
    program, greedy = _stages(params, vocab_size)
    named = FloatSettings(*(getattr(params, name) for name in FloatSettings._fields))
    floats = named._replace(repeat_penalty=params.repeat_penalty * params.repetition_penalty)  # one of them is 1
    own_window = "repeat_last_n" in params.given
    steers = params.adaptive_target >= 0 and (params.samplers is None or "adaptive_p" in params.samplers)
    key_high, key_low = _key(params.seed, choice)
    ints = IntSettings(
        key_high=key_high,
        key_low=key_low,
        min_tokens=min(params.min_tokens, UNBOUNDED),
        min_keep=min(params.min_keep, vocab_size),
        top_k=min(params.top_k, vocab_size),
        dry_allowed_length=min(params.dry_allowed_length, UNBOUNDED),
        dry_penalty_last_n=min(params.dry_penalty_last_n, UNBOUNDED),
        repeat_window=min(params.repeat_last_n, UNBOUNDED) if params.repetition_penalty == 1 else UNBOUNDED,
        additive_window=min(params.repeat_last_n, UNBOUNDED) if own_window else UNBOUNDED,
        additive_skips_prompt=not own_window,
        biased=bool(params.logit_bias),
        greedy=greedy,
        adaptive=steers and not params.mirostat and not greedy,
        logprobs=params.logprobs is not None,
    )
    return Settings(
        np.array(floats, np.float32),
        np.array(ints, np.int32),
        np.array(program + [Op.END] * (MAX_STAGES + 1 - len(program)), np.int32),
        _request_bias(_BiasKey(params.logit_bias), vocab_size, vocabulary),
        _stop_set(tuple(end_ids), params.stop_token_ids, vocab_size),
        _breakers(params.dry_sequence_breakers if Op.DRY in program else (), vocab_size, vocabulary),
    )


def blank(vocab_size: int) -> Settings:
    """Settings with the right shapes, for warming up."""
    return prepare(SamplingParams(seed=0), 0, vocab_size, (), None)


def _stages(params: SamplingParams, vocab_size: int) -> tuple[list[Op], bool]:
    """The stages that can change this request's token, and whether the best token is then taken in place of a draw."""
    p = params
    greedy = p.temperature < GREEDY_BELOW
    if p.mirostat:
        mirostat = Op.MIROSTAT_1 if p.mirostat == 1 else Op.MIROSTAT_2
        return ([] if greedy else [Op.TEMPERATURE] * (p.temperature != 1) + [mirostat]), greedy

    scaled = p.repetition_penalty != 1 or (p.repeat_penalty != 1 and p.repeat_last_n > 0)
    additive = (p.frequency_penalty or p.presence_penalty) and (p.repeat_last_n or "repeat_last_n" not in p.given)
    by_name = {  # each stage's Op, and whether it is on
        "penalties": (Op.PENALTIES, scaled or additive),
        "dry": (Op.DRY, p.dry_multiplier and p.dry_penalty_last_n),
        "temperature": (Op.DYNAMIC_TEMPERATURE, True) if p.dynatemp_range else (Op.TEMPERATURE, p.temperature != 1),
        "top_n_sigma": (Op.TOP_N_SIGMA, p.top_n_sigma > 0),
        "top_k": (Op.TOP_K if p.top_k <= SHORTLIST else Op.DEEP_TOP_K, 0 < p.top_k < vocab_size),
        "typ_p": (Op.TYPICAL, p.typical_p < 1),
        "top_p": (Op.TOP_P, p.top_p < 1),
        "min_p": (Op.MIN_P_WITH_MIN_KEEP if p.min_keep > 1 else Op.MIN_P, p.min_p > 0),
        "xtc": (Op.XTC, p.xtc_probability > 0 and p.xtc_threshold <= 0.5),
        "adaptive_p": (Op.END, False),  # wherever it is named, it is part of the draw
    }
    order = list(STAGES if p.samplers is None else p.samplers)
    if greedy := greedy and "temperature" in order:
        order = order[: order.index("temperature")]  # one token is left there, and no stage removes the last
    ops: list[Op] = []
    for name in order:
        op, on = by_name[name]
        if on and op == Op.TOP_P and ops[-1:] == [Op.TOP_K]:
            ops[-1] = Op.TOP_K_THEN_TOP_P
        elif on:
            ops.append(op)
    return ops, greedy


def _key(seed: int | None, choice: int) -> list[int]:
    data = os.urandom(8) if seed is None else hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()
    return np.frombuffer(data, "<i4").tolist()


def _in_vocabulary(tokens: Iterable[int], vocab_size: int, param: str) -> list[int]:
    tokens = list(tokens)
    if tokens and max(tokens) >= vocab_size:
        raise InvalidRequest(f"{param} names token {max(tokens)}, but this model's ids end at {vocab_size - 1}", param)
    return tokens


# What is as wide as the vocabulary is cached, so that thousands of waiting choices share one copy.


@lru_cache(maxsize=16)
def _stop_set(end_ids: tuple[int, ...], stop_ids: tuple[int, ...], vocab_size: int) -> np.ndarray:
    stop_set = np.zeros(vocab_size, bool)
    stop_set[[token for token in end_ids if 0 <= token < vocab_size]] = True
    stop_set[_in_vocabulary(stop_ids, vocab_size, "stop_token_ids")] = True
    return stop_set


class _BiasKey:
    """Equal only for the very same tuple, which a request's choices share, so none but the first reads through it."""

    def __init__(self, entries: Sequence[tuple[int | str, float | bool]]) -> None:
        self.entries = entries

    def __hash__(self) -> int:
        return id(self.entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BiasKey) and other.entries is self.entries


@lru_cache(maxsize=16)
def _request_bias(key: _BiasKey, vocab_size: int, vocabulary: Vocabulary | None) -> np.ndarray:
    entries = tuple((name, -np.inf if value is False else value) for name, value in key.entries)
    return _bias(entries, vocab_size, vocabulary)


@lru_cache(maxsize=16)
def _bias(entries: tuple[tuple[int | str, float], ...], vocab_size: int, vocabulary: Vocabulary | None) -> np.ndarray:
    sums: defaultdict[int, float] = defaultdict(float)
    for name, value in entries:
        if isinstance(name, int):
            sums[name] += value
        elif vocabulary is None:
            raise InvalidRequest(f"logit_bias names the text {name!r}; without a tokenizer, give ids", "logit_bias")
        else:
            for token in vocabulary.encode_plain(name):
                sums[token] += value
    values, largest = np.array(list(sums.values())), np.finfo(np.float32).max
    removed = values == -np.inf
    bias = np.zeros(vocab_size, np.float32)
    bias[_in_vocabulary(sums, vocab_size, "logit_bias")] = np.where(removed, values, values.clip(-largest, largest))
    if removed.sum() == vocab_size:
        raise InvalidRequest("logit_bias removes every token; leave at least one", "logit_bias")
    return bias


@lru_cache(maxsize=16)
def _breakers(strings: tuple[str, ...], vocab_size: int, vocabulary: Vocabulary | None) -> Breakers:
    if not any(strings):
        return Breakers.from_sequences([], vocab_size)
    if vocabulary is None:
        message = f"dry_sequence_breakers={list(strings)} needs a tokenizer; without one, give []"
        raise InvalidRequest(message, "dry_sequence_breakers")
    return Breakers.from_strings(strings, vocabulary, vocab_size)
