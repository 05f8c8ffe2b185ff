"""Tuned tile sizes, as data: one JSON file a chip, with an entry for each kernel and shape.

    {"version": 1, "chip": "TPU v6 lite", "tiles": {"grouped_matmul rows=16 inputs=2048 ...": {"band": 512}}}

The table that `jaxinfer doctor --tune` saves in the user's cache folder overrides one that ships in `tuned/`.
"""

import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from jaxinfer.errors import InvalidOption

log = logging.getLogger(__name__)

VERSION = 1
SHIPPED = Path(__file__).with_name("tuned")

Tiling = TypeVar("Tiling", bound=NamedTuple)
Shape = Mapping[str, object]
Candidates = Mapping[str, Sequence[Any]]
Entries = Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class TileTable:
    entries: Entries = field(default_factory=dict, hash=False)

    def choose(self, kernel: str, shape: Shape, default: Tiling, candidates: Candidates) -> Tiling:
        key = entry_key(kernel, shape)
        tuned = self.entries.get(key, {})
        if any(value not in candidates.get(name, ()) for name, value in tuned.items()):
            log.warning(f"The tuned tiles {tuned} no longer suit {key}, and are not used; run jaxinfer doctor --tune")
            return default
        return default._replace(**tuned)


def entry_key(kernel: str, shape: Shape) -> str:
    return " ".join([kernel, *(f"{name}={value}" for name, value in shape.items())])


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxinfer"


def table_path(chip: str, folder: Path | None = None) -> Path:
    name = re.sub(r"\W+", "-", chip.lower())
    return (folder or cache_folder() / "tiles") / f"{name}.json"


def load_table(chip: str) -> TileTable:
    return TileTable({**read_entries(table_path(chip, SHIPPED)), **read_entries(table_path(chip))})


def read_entries(path: Path) -> Entries:
    if not path.is_file():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != VERSION:
            raise ValueError(f"it has version {stored['version']}, and this jaxinfer reads version {VERSION}")
        return {key: dict(values) for key, values in stored["tiles"].items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InvalidOption(f"{path} is no tile table ({error!r}); delete it, and run jaxinfer doctor --tune") from None


def save_entries(chip: str, entries: Entries, folder: Path | None = None) -> Path:
    """Add to the chip's table. Entries for other shapes stay."""
    path = table_path(chip, folder)
    stored = {"version": VERSION, "chip": chip, "tiles": dict(sorted({**read_entries(path), **entries}.items()))}
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}")
    unfinished.write_text(json.dumps(stored, indent=1) + "\n")
    unfinished.replace(path)
    return path
