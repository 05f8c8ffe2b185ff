"""What a job's answers depend on. Each result records it, so that a resumed job cannot mix two kinds unasked."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VERSION = 1

Settings = dict[str, Any]


def job_settings(model: str, flags: Mapping[str, Any]) -> Settings:
    """`flags` are those that can change an answer. One that was not given is None."""
    given = {name: value for name, value in flags.items() if value is not None}
    name = os.path.abspath(model) if Path(model).exists() else model
    return json.loads(json.dumps({"version": VERSION, "model": name, **given}, default=str))


def check_unchanged(target: str, earlier: Settings | None, now: Settings) -> None:
    """Results that record no settings go with any. The hub's `commit` is compared once it is known."""
    if not isinstance(earlier, dict):
        return
    names = [name for name in earlier | now if name != "commit" or (name in earlier and name in now)]
    changes = [
        f"{name} was {earlier.get(name, 'not set')} and is {now.get(name, 'not set')}"
        for name in names
        if earlier.get(name) != now.get(name)
    ]
    if changes:
        raise ValueError(
            f"{target} was begun with other settings: {'; '.join(changes)}. "
            "Restore them, choose another --output, or pass --allow-changes"
        )
