"""`SamplingParams`. Each field is declared once: its flags, wire names, check and row in the manual follow."""

import difflib
import hashlib
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Self

from jaxinfer.errors import InvalidRequest
from jaxinfer.sampling import checks
from jaxinfer.sampling.checks import boolean, factor, integer, number, window

MAX_LOGPROBS = 20
MAX_CHOICES = 128


@dataclass(frozen=True)
class Field:
    name: str
    type: Any  # of the value in normal form
    default: Any
    check: checks.Check
    help: str
    aliases: tuple[str, ...]
    flags: tuple[str, ...]  # none if only a request can set the field


def _field(default: Any, check: checks.Check, help: str, aliases: str = "", flags: str | None = "") -> Any:
    """`flags` are those besides the name with dashes; None declares a field that only a request can set."""
    return field(default=default, metadata={"check": check, "help": help, "aliases": aliases, "flags": flags})


@dataclass(frozen=True, init=False, repr=False, eq=False)
class SamplingParams:
    """How to generate. Takes any field or alias as a keyword; None means not given.

    Each attribute holds the value in force: the one given, else one from `with_defaults`, else the default below.
    """

    max_tokens: int | None = _field(
        None, checks.token_limit, "Most tokens to generate. Unset or -1: the rest of the context.", flags=None
    )
    n: int = _field(1, integer(1, MAX_CHOICES), "Choices to generate for each prompt.", flags=None)
    stop: tuple[str, ...] = _field((), checks.stop_strings, "Strings that end the output.", flags=None)
    stop_token_ids: tuple[int, ...] = _field((), checks.token_ids, "More tokens that end the output.", flags=None)
    logprobs: int | None = _field(
        None, integer(0, MAX_LOGPROBS), "Report each token's logprob, and this many alternatives.", flags=None
    )
    prompt_logprobs: int | None = _field(
        None, integer(0, MAX_LOGPROBS), "Report each prompt token's logprob, and this many alternatives.", flags=None
    )
    stop_regex: tuple[str, ...] = _field((), checks.stop_strings, "Patterns whose match ends the output.", flags=None)
    bad_words: tuple[str, ...] = _field((), checks.words, "Words that the output may not hold.", flags=None)
    allowed_token_ids: tuple[int, ...] | None = _field(
        None, checks.some_token_ids, "The only tokens that may be drawn.", flags=None
    )
    min_tokens: int = _field(0, integer(0), "Tokens to generate before any stop token may come.", "min_new_tokens")
    ignore_eos: bool = _field(False, boolean, "Carry on after the model's end tokens.")
    seed: int | None = _field(None, checks.seed, "Makes the draws repeatable. Unset or -1: random.", flags="-s")
    logit_bias: tuple[tuple[int | str, float | bool], ...] = _field(
        (), checks.logit_bias, "Added to the logits of the tokens named; false removes a token.", flags="-l"
    )

    repeat_penalty: float = _field(1.0, factor, "Scales down tokens among the last repeat_last_n. 1 is off.")
    repeat_last_n: int = _field(64, window, "Window of repeat_penalty, prompt included. 0 is off.")
    repetition_penalty: float = _field(1.0, factor, "Scales down tokens anywhere in the prompt or output. 1 is off.")
    frequency_penalty: float = _field(0.0, number(), "Subtracted once for each time that a token was generated.")
    presence_penalty: float = _field(0.0, number(), "Subtracted once from each token that was generated.")

    dry_multiplier: float = _field(0.0, number(), "DRY's penalty on a token that would extend a repeat. 0 is off.")
    dry_base: float = _field(1.75, number(1), "Each further token of the repeat multiplies the penalty by this.")
    dry_allowed_length: int = _field(2, integer(0), "Shortest repeat whose extension DRY penalises.")
    dry_penalty_last_n: int = _field(64, window, "Window of DRY, prompt included. 0 is off.")
    dry_sequence_breakers: tuple[str, ...] = _field(
        ("\n", ":", '"', "*"), checks.breakers, "Strings that no repeat runs across.", flags="--dry-sequence-breaker"
    )

    temperature: float = _field(1.0, number(0), "Divides the logits. 0 is greedy.", flags="--temp")
    dynatemp_range: float = _field(0.0, number(0), "Entropy moves the temperature this far either way. 0 is off.")
    dynatemp_exponent: float = _field(
        1.0, number(0), "Power of the normalised entropy in dynamic temperature.", flags="--dynatemp-exp"
    )
    top_n_sigma: float = _field(
        -1.0, number(), "Keeps logits this many deviations from the best. 0 or less is off.", flags="--top-nsigma"
    )
    top_k: int = _field(0, integer(-1), "Keeps this many of the likeliest tokens. 0 or -1 is off.")
    typical_p: float = _field(
        1.0, number(0, 1), "Keeps this much mass, nearest in surprise to the entropy. 1 is off.", "typ_p", "--typical"
    )
    top_p: float = _field(1.0, number(0, 1), "Keeps the likeliest tokens that reach this mass. 1 is off.")
    min_p: float = _field(0.0, number(0, 1), "Keeps tokens at least this fraction as likely as the best. 0 is off.")
    xtc_probability: float = _field(0.0, number(0, 1), "Chance that XTC removes the likeliest tokens. 0 is off.")
    xtc_threshold: float = _field(0.1, number(0, 1), "XTC removes all tokens this likely but the last of them.")
    min_keep: int = _field(0, integer(0), "Fewest tokens that typical_p, top_p, min_p and XTC may leave.")

    mirostat: int = _field(0, integer(0, 2), "Version of mirostat, which replaces all but temperature. 0 is off.")
    mirostat_tau: float = _field(5.0, number(0), "Surprise, in bits, that mirostat aims at.", flags="--mirostat-ent")
    mirostat_eta: float = _field(0.1, number(0), "Mirostat's learning rate.", flags="--mirostat-lr")
    adaptive_target: float = _field(-1.0, number(high=1), "Probability that adaptive-p steers to. Below 0 is off.")
    adaptive_decay: float = _field(0.9, number(0, 0.99), "Weight of the past in adaptive-p's running mean.")
    samplers: tuple[str, ...] | None = _field(
        None,
        checks.samplers,
        "The stages to run, in order, as names or letters. Unset: edtskypmxa.",
        flags="--sampler-seq --sampling-seq",
    )

    _given: Mapping[str, Any] = field(init=False)
    _inherited: Mapping[str, Any] = field(init=False)

    def __init__(self, /, **values: Any) -> None:
        self._settle(_checked(values), {})

    def _settle(self, given: Mapping[str, Any], inherited: Mapping[str, Any]) -> Self:
        values = {**inherited, **given}
        if given.keys() & {"repeat_penalty", "repetition_penalty"}:  # either spelling displaces a default in both
            windowed, whole = given.get("repeat_penalty", 1.0), given.get("repetition_penalty", 1.0)
            if windowed != whole and 1 not in (windowed, whole):
                message = f"repeat_penalty={windowed} and repetition_penalty={whole} disagree; give only one"
                raise InvalidRequest(message, "repetition_penalty")
            values |= {"repeat_penalty": windowed, "repetition_penalty": whole if windowed == 1 else 1.0}
        limit = values.get("max_tokens")
        if limit is not None and given.get("min_tokens", 0) > limit:
            raise InvalidRequest(f"min_tokens={given['min_tokens']} must not exceed max_tokens={limit}", "min_tokens")
        vars(self).update(values, _given=given, _inherited=inherited)
        return self

    @property
    def given(self) -> frozenset[str]:
        """The fields that were set on this object itself, rather than by `with_defaults`."""
        return frozenset(self._given)

    def with_defaults(self, defaults: "SamplingParams") -> Self:
        """Fill what is still unset from `defaults`: `request.with_defaults(flags).with_defaults(model)`."""
        return type(self)()._settle(self._given, defaults._values() | self._values())

    def replace(self, /, **changes: Any) -> Self:
        """A copy with some fields changed. None unsets a field."""
        changed = {_lookup(key).name for key in changes}
        given = {name: value for name, value in self._given.items() if name not in changed}
        inherited = {name: value for name, value in self._inherited.items() if name not in changed}
        return type(self)()._settle(given | _checked(changes), inherited)

    def split(self, count: int) -> list[Self]:
        """`count` copies, each with a seed of its own that follows from this one, so that equal prompts differ."""
        if not isinstance(count, Integral) or count < 0:
            raise InvalidRequest(f"count={count!r} must be the number of inputs", "count")
        if self.seed is None:
            return [self] * count
        digests = (hashlib.blake2b(f"{self.seed}/{row}".encode(), digest_size=7).digest() for row in range(count))
        return [self.replace(seed=int.from_bytes(digest)) for digest in digests]

    def as_dict(self) -> dict[str, Any]:
        """Every field's value in force, fit for JSON."""
        return {entry.name: _as_lists(getattr(self, entry.name)) for entry in FIELDS}

    @classmethod
    def from_wire(cls, body: Mapping[str, Any]) -> Self:
        """Pick the fields and aliases out of a request body. `logprobs` must already be a count or None."""
        return cls(**{key: value for key, value in body.items() if key in _BY_NAME})

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> Self:
        """A model's own defaults, from its generation_config.json."""
        values = {key: value for key, value in config.items() if key in _BY_NAME and _BY_NAME[key].flags}
        if config.get("do_sample") is False:
            values["temperature"] = 0
        try:
            return cls(**values)
        except InvalidRequest as error:
            raise InvalidRequest(f"generation_config.json: {error}", error.param) from None

    @classmethod
    def from_flags(cls, values: Mapping[str, Any]) -> Self:
        """Read command-line values, keyed by field name, with None for a flag that was not used.

        Three take llama.cpp's notation. `samplers` is one string: names joined by ";", or letters. `logit_bias` is a
        list such as ["15043+1", "2-inf"]. `dry_sequence_breakers` is a list, in which "none" drops what came before.
        """
        values = dict(values)
        if isinstance(order := values.get("samplers"), str):
            names = [name.strip() for name in order.split(";") if name.strip()]
            spelled_out = any(order in (name, *others) for name, (_, *others) in checks.STAGES.items())
            values["samplers"] = names if ";" in order or spelled_out else order
        values["logit_bias"] = [_bias_entry(entry) for entry in values.get("logit_bias") or ()] or None
        breakers = list(values.get("dry_sequence_breakers") or ()) or None
        while breakers and "none" in breakers:
            del breakers[: breakers.index("none") + 1]
        return cls(**values | {"dry_sequence_breakers": breakers})

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in _BY_NAME}

    def _identity(self) -> tuple[Any, ...]:
        # False == 0, but the one removes a token and the other does not: hence the text of the values.
        return repr(sorted(self._values().items())), self.given

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingParams) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        shown = {k: v for k, v in self._values().items() if k in self._given or v != _BY_NAME[k].default}
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def _describe(name: str, type: Any, default: Any, check: checks.Check, help: str, aliases: str, flags: Any) -> Field:
    all_flags = () if flags is None else ("--" + name.replace("_", "-"), *flags.split())
    return Field(name, type, default, check, help, tuple(aliases.split()), all_flags)


FIELDS = tuple(_describe(f.name, f.type, f.default, **f.metadata) for f in fields(SamplingParams) if f.metadata)
_BY_NAME = {name: entry for entry in FIELDS for name in (entry.name, *entry.aliases)}


def _lookup(key: str) -> Field:
    if key not in _BY_NAME:
        hint = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(key, _BY_NAME, 1))
        raise InvalidRequest(f"{key} is not a sampling field{hint}", key)
    return _BY_NAME[key]


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, raw in values.items():
        entry = _lookup(key)
        if raw is None:
            continue
        try:
            value = entry.check(raw)
        except ValueError as error:
            raise InvalidRequest(f"{key}={reprlib.repr(raw)} must {error}", key) from None
        if entry.name in result and result[entry.name] != value:
            names = " and ".join((entry.name, *entry.aliases))
            raise InvalidRequest(f"{names} are one field, given as {result[entry.name]} and {value}; give one", key)
        result[entry.name] = value
    return result


def _bias_entry(text: str) -> tuple[int, float | bool]:
    match = re.fullmatch(r"([0-9]+)(-inf|[+-](?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)", text)
    if not match:
        raise InvalidRequest(f"--logit-bias {text!r} must look like 15043+1, 15043-0.5 or 15043-inf", "logit_bias")
    return int(match[1]), False if match[2] == "-inf" else float(match[2])


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value
