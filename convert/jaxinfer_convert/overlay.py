"""An adapter as a model: a temporary folder of links, to its own files and to those of its base."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path

from jaxinfer_convert.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_LINK, SIDE_FILES, read_json, tower_folder
from jaxinfer_convert.peft import Peft

# A tokenizer's files, and a template's, make sense only together. So each set comes whole from one folder.
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "tiktoken.model", "vocab.json", "merges.txt")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")


def overlay(adapter: Path, base: Path, name: str) -> Path:
    """It has no weights but the adapter's. The base's lie under `BASE_LINK`, once they are downloaded."""
    vocab_size = Peft(adapter, name).vocab_size()
    inherited = [pattern for pattern in SIDE_FILES if pattern not in _superseded(adapter)]
    files = _files(base, inherited) | _files(adapter, [*SIDE_FILES, ADAPTER_CONFIG, *ADAPTER_WEIGHTS])
    del files[Path("config.json")]
    files |= {Path(BASE_LINK): base} | ({Path(tower): base / tower} if (tower := tower_folder(base)) else {})

    folder = Path(tempfile.mkdtemp(prefix="jaxinfer-adapter-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for link, target in files.items():
        (folder / link).parent.mkdir(parents=True, exist_ok=True)
        (folder / link).symlink_to(target.absolute())
    config = read_json(base / "config.json")
    if vocab_size:
        (config.get("text_config") or config)["vocab_size"] = vocab_size
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def _superseded(adapter: Path) -> list[str]:
    settings = adapter / "tokenizer_config.json"
    has_template = _files(adapter, _TEMPLATES) or (settings.exists() and read_json(settings).get("chat_template"))
    return [*(_VOCABULARIES if _files(adapter, _VOCABULARIES) else ()), *(_TEMPLATES if has_template else ())]


def _files(folder: Path, patterns: list[str] | tuple[str, ...]) -> dict[Path, Path]:
    return {file.relative_to(folder): file for pattern in patterns for file in folder.glob(pattern)}
