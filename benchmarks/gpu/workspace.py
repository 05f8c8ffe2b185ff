"""What the stages share: the models' shapes, the results so far, and the folder that holds them."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.support.shapes import write_config

ROOT = Path(__file__).resolve().parents[2]
MODELS = {"llama": "llama-3.1-8b", "qwen": "qwen3-30b-a3b"}
TOY = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "vocab_size": 256,
}
SETTINGS = "JAXINFER_GPU_WORKSPACE"


@dataclass(frozen=True)
class Workspace:
    folder: Path
    rehearsal: bool
    tune_seconds: float

    @classmethod
    def inherited(cls) -> "Workspace":
        """In a stage's process."""
        folder, rehearsal, tune_seconds = json.loads(os.environ[SETTINGS])
        return cls(Path(folder), rehearsal, tune_seconds)

    def environment(self) -> dict[str, str]:
        return {
            SETTINGS: json.dumps([str(self.folder), self.rehearsal, self.tune_seconds]),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "convert"), os.environ.get("PYTHONPATH", "")]),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "cache" / "inductor"),
            "JAX_PLATFORMS": "cpu" if self.rehearsal else "cuda",  # so that a plugin that fails is an error
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def config(self, model: str, **changes: Any) -> Path:
        """A folder with the model's config.json."""
        folder = self.folder / "configs" / model
        folder.mkdir(parents=True, exist_ok=True)
        return write_config(folder, MODELS[model], **changes | (TOY if self.rehearsal else {}))

    def checkpoint(self, model: str) -> Path:
        """Two layers as transformers saved them, and what it computes from them."""
        return self.folder / "checkpoints" / model

    def record(self, stage: str, kind: str, /, **fields: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "results.jsonl").open("a") as results:
            print(json.dumps({"stage": stage, "kind": kind, "rehearsal": self.rehearsal, **fields}), file=results)

    def latest(self, stage: str, kind: str) -> list[dict[str, Any]]:
        """The records of the stage's last run."""
        path, found = self.folder / "results.jsonl", []
        for record in map(json.loads, path.read_text().splitlines() if path.exists() else ()):
            if record["stage"] == stage:
                found = [] if record["kind"] == "started" else [*found, record]
        return [record for record in found if record["kind"] == kind]

    def finished(self, stage: str) -> bool:
        model, _, name = stage.partition(".")
        if name == "reference" and not self.checkpoint(model).exists():  # it was left on another machine
            return self.finished(f"{model}.numbers")
        return any(record["status"] == 0 for record in self.latest(stage, "ended"))

    def restore(self, out: Path) -> None:
        """Undo `copy_to`, unless this workspace has results of its own."""
        if not (self.folder / "results.jsonl").exists():
            tables = self.folder / "cache" / "jaxinfer" / "tiles"
            tables.mkdir(parents=True, exist_ok=True)
            for path in out.iterdir():
                shutil.copyfile(path, (tables if path.suffix == ".json" else self.folder) / path.name)

    def copy_to(self, out: Path | None) -> None:
        if out:
            out.mkdir(parents=True, exist_ok=True)
            for pattern in ("results.jsonl", "log.txt", "cache/jaxinfer/tiles/*.json"):
                for path in self.folder.glob(pattern):
                    shutil.copy(path, out)
