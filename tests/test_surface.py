"""The public surface is what surface.txt lists. A line may be added; changing or removing one breaks users' code.

After an addition, `python -m tests.test_surface` adds its lines.
"""

import inspect
import tempfile
from contextlib import closing
from dataclasses import fields, is_dataclass
from pathlib import Path

from jaxinfer_serving.batch.store import Store
from jaxinfer_serving.cli.commands import build_parser
from jaxinfer_serving.http.app import create_app
from jaxinfer_serving.http.options import ServerOptions
from jaxinfer_serving.service import Service

import jaxinfer
from jaxinfer import errors, sampling
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.trace import Trace
from jaxinfer.models.trainable import Model
from jaxinfer.text.options import TextOptions
from jaxinfer.text.requests import NOT_ON_THE_WIRE, ChatRequest, CompletionRequest
from jaxinfer.text.results import Delta, Result, TokenLogprob, ToolCall

PINNED = Path(__file__).with_name("surface.txt")
DOCS = PINNED.parent.parent / "docs"
KEYWORDS = {  # what each `**options` takes
    "LLM": [*fields(EngineOptions), *fields(TextOptions)],
    "LLM.generate": [each for each in fields(CompletionRequest) if each.name not in ("prompt", *NOT_ON_THE_WIRE)],
    "LLM.chat": [each for each in fields(ChatRequest) if each.name not in ("messages", *NOT_ON_THE_WIRE)],
}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters])


def members(cls, prefix, hidden=()):
    names = {
        *vars(cls),
        *getattr(cls, "_fields", ()),
        *(each.name for each in (fields(cls) if is_dataclass(cls) else ())),
    }
    for name in sorted(name for name in names if not name.startswith("_") and name not in hidden):
        member = getattr(cls, name, None)
        yield f"{prefix}.{name}{signature(member) if inspect.isfunction(member) or inspect.ismethod(member) else ''}"


def python_names():
    for module in (jaxinfer, sampling):
        for name in sorted(module.__all__):
            yield f"{module.__name__}.{name}{'' if name == 'Breakers' else signature(getattr(module, name))}"
    yield from members(jaxinfer.LLM, "LLM")
    yield f"Model.__call__{signature(Model.__call__)}"
    for method, keywords in KEYWORDS.items():
        yield from (f"{method} keyword {each.name}={each.default!r}" for each in keywords)
    for field in sampling.FIELDS:
        yield from (f"SamplingParams keyword {name}={field.default!r}" for name in (field.name, *field.aliases))
    for_front_ends = ("from_wire", "from_flags", "given", *(field.name for field in sampling.FIELDS))
    yield from members(jaxinfer.SamplingParams, "SamplingParams", for_front_ends)
    yield from members(sampling.Breakers, "Breakers", ["from_strings", *sampling.Breakers._fields])
    for record in (Result, Delta, TokenLogprob, ToolCall, Trace):
        yield from members(record, record.__name__, ["join"])
    for name, error in inspect.getmembers(errors, inspect.isclass):
        yield f"jaxinfer.errors.{name} is a {'ValueError' if issubclass(error, ValueError) else 'RuntimeError'}"


def commands():
    """The flags that several commands share are listed once."""
    parser, takers = build_parser(), {}
    for name, command in {"jaxinfer": parser, **parser._subparsers._group_actions[0].choices}.items():
        operands = [action.metavar for action in command._actions if not action.option_strings]
        yield f"command {name} {' '.join(operands)}"
        for flag in (flag for action in command._actions for flag in action.option_strings):
            takers.setdefault(flag, []).append(name)
    yield from (f"flag {flag} of {' '.join(names)}" for flag, names in sorted(takers.items()))


def routes():
    with tempfile.TemporaryDirectory() as folder, closing(Store(Path(folder))) as store:
        options = ServerOptions(weights_root=folder, lora_folder=folder, api_key="key")
        app = create_app(Service("model", []), store, options)
    for route in sorted(app.routes, key=lambda route: route.path):
        yield from (f"route {method} {route.path}" for method in getattr(route, "methods", {"GET"}) - {"HEAD"})


def surface():
    return [*python_names(), *commands(), *routes()]


def extends(line, earlier):
    """Whether it gives a flag to more commands, or a function more optional keywords."""
    if line.startswith("flag "):
        return line.split()[:2] == earlier.split()[:2] and set(earlier.split()) <= set(line.split())
    name, _, parameters = line.removesuffix(")").partition("(")
    positional, star, keywords = parameters.partition(", *, ")
    kept = [each for each in keywords.split(", ") if "=" not in each or each in earlier]
    kept = ["*", *kept] if any("=" in each for each in kept) else kept
    return bool(star) and f"{name}({', '.join([positional, *kept])})" == earlier


def test_the_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    lost = [earlier for earlier in pinned - found if not any(extends(line, earlier) for line in found)]
    assert not lost, "these were changed or removed"
    assert not found - pinned, "these are new; if they are meant to be public, run python -m tests.test_surface"


def test_records_unpack_and_are_built_by_position_as_they_always_were():
    tuples = {
        Delta: "index text reasoning tool_calls token_ids logprobs finish_reason matched_stop",
        TokenLogprob: "token_id token raw logprob top offset",
    }
    for record, names in tuples.items():
        assert record._fields == tuple(names.split())
    classes = {
        Result: "index text token_ids finish_reason matched_stop reasoning tool_calls logprobs prompt_token_ids",
        ToolCall: "index id name arguments",
    }
    for record, names in classes.items():
        built = record(*names.split())
        assert [getattr(built, name) for name in names.split()] == names.split()


def test_the_manual_has_every_sampling_field_as_it_is_declared():
    manual = (DOCS / "sampling.md").read_text()
    for field in sampling.FIELDS:
        (row,) = [line for line in manual.splitlines() if line.startswith(f"| `{field.name}`") and field.help in line]
        assert all(f"`{name}`" in row for name in (*field.aliases, *field.flags[1:]))
        assert not isinstance(field.default, int | float) or f"| {field.default} |" in row
    assert [name for name in sampling.__all__ if f"`{name}" not in manual] == []


def test_the_manual_names_every_method_and_keyword_of_llm():
    manual = (DOCS / "python.md").read_text()
    names = [f"llm.{name}" for name in vars(jaxinfer.LLM) if not name.startswith("_")]
    names += [f"`{each.name}`" for keywords in KEYWORDS.values() for each in keywords]
    assert [name for name in names if name not in manual] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(dict.fromkeys([*PINNED.read_text().splitlines(), *surface()])) + "\n")
