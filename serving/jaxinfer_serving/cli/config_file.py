"""`jaxinfer serve --config FILE`: YAML that maps the names of long flags to their values."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxinfer.errors import InvalidOption
from jaxinfer_serving.cli.peers import SWITCHES_WITHOUT_EFFECT, unify_spellings


def fill_from_file(args: Namespace, parser: ArgumentParser) -> None:
    """Give `args` the file's settings, where the command line left them open. `parser` is that of `serve`."""
    from_file, unknown = parser.parse_known_args(list(_flags(Path(args.config), parser)))
    if unknown or from_file.config:
        raise InvalidOption(f"{args.config} has {(unknown or ['--config'])[0].partition('=')[0]}, which it cannot set")
    unify_spellings(from_file)
    for name, value in vars(from_file).items():
        if getattr(args, name) == parser.get_default(name):
            setattr(args, name, value)


def _flags(path: Path, parser: ArgumentParser) -> Iterator[str]:
    import yaml

    def knows(flag: str) -> bool:
        return not parser.parse_known_args([flag])[1]

    try:
        data = path.read_bytes()
        settings, spelled = yaml.safe_load(data) or {}, yaml.load(data, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:  # its own words quote the line, which may hold the key
        lines = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        raise InvalidOption(f"{path} is not YAML at line {' or '.join(map(str, lines))}; check its quotes") from None
    except yaml.YAMLError as error:
        raise InvalidOption(f"{path} is not YAML: {error}") from None
    if not isinstance(settings, dict):
        raise InvalidOption(f"{path} must map flags to values, as in `port: 8000`")
    for key, value in settings.items():
        name = str(key).lstrip("-").replace("_", "-")
        if value is True or (value is False and (f"--{name}" in SWITCHES_WITHOUT_EFFECT or not knows(f"--{name}"))):
            yield f"--{name}"
        elif value is False:
            yield from filter(knows, [f"--no-{name}"])  # a plain switch is off already
        elif value is None and name == "api-key":  # as a template leaves it when its variable is not set
            raise InvalidOption(f"{path} has an empty api-key; give one, or remove the line to serve without")
        elif value is not None:
            flags = [f"--{name}={text}" for text in _texts(value, spelled.get(key))]
            if len(flags) > 1 and parser.parse_known_args(flags) == parser.parse_known_args(flags[-1:]):
                raise InvalidOption(f"{path} gives {name} {len(flags)} values, but it takes one")
            yield from flags


def _texts(value: Any, spelled: Any) -> list[str]:
    """Scalars stay as they were written, or a key or a revision such as 0123 would be read as a number."""
    if isinstance(value, dict):
        return [json.dumps(value, default=str)]
    if isinstance(value, list):
        return [text for item, own in zip(value, spelled, strict=True) for text in _texts(item, own)]
    return [str(spelled)]
