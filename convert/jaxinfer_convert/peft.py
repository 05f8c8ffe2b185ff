"""A PEFT folder, read into what it does to each of a model's tensors."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxinfer_convert.files import ADAPTER_CONFIG, CheckpointError, adapter_weights, read_json
from jaxinfer_convert.safetensors_file import open_safetensors
from jaxinfer_convert.tensor import FLOATS, Source
from jaxinfer_convert.torch_file import open_torch_file

_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora")
_ONLY_FOR_TRAINING = ("eva_config", "megatron_config", "runtime_config")
_ALTERS_THE_BASE = re.compile(r"pissa.*|olora|corda|loftq|lora_ga", re.IGNORECASE)
_STACKED = ("gate_up_proj", "up_proj", "down_proj")  # the experts' parameters, in the order that PEFT wraps them
_FACTOR = re.compile(r"(.+?)((?:\.base_layer)*)\.lora_(A\.weight|embedding_A)")
_WRAPPER = "base_model.model."
_TOKENS = ".token_adapter.trainable_tokens_delta"


@dataclass
class Change:
    """Of one tensor: it is replaced, then has rows replaced, gains `scale * b @ a`, and is rescaled."""

    replacement: Source | None = None
    in_place: bool = False  # the replacement overwrites the base's own tensor, so a tied one follows
    tokens: tuple[list[int], Source] | None = None
    a: Source | None = None
    b: Source | None = None  # without `a`, a bias
    rank: int = 0
    scale: float = 1.0
    is_table: bool = False  # its factors are those of the transposed matrix
    magnitude: Source | None = None  # DoRA's

    @property
    def experts(self) -> int:
        return self.a.shape[0] // self.rank if self.a else 1

    def factors(self) -> tuple[np.ndarray, np.ndarray]:
        """Float32 [experts, out, rank] with the scale in it, and [experts, rank, in]."""
        assert self.a and self.b
        a, b = self.a.read(dtype=np.float32), self.b.read(dtype=np.float32) * np.float32(self.scale)
        return b.reshape(len(b), self.rank, -1).transpose(2, 0, 1), a.reshape(-1, self.rank, a.shape[1])


class Peft:
    """`changes` go by the tensors' names in the model that transformers loads. Only the file's header is read."""

    def __init__(self, folder: Path, name: str | None = None) -> None:
        self.name = name or str(folder)
        self._config = read_json(folder / ADAPTER_CONFIG)
        self._refuse_variants()
        if (path := adapter_weights(folder)) is None:
            raise self.error("has no adapter_model.safetensors")
        stored = open_safetensors(path) if path.suffix == ".safetensors" else open_torch_file(path)
        self._left: dict[str, Source] = {_model_name(name): tensor for name, tensor in stored.items()}
        self._added_root = "model." if any(map(_lacks_root, stored)) else ""
        self.changes: dict[str, Change] = {}
        try:
            self._sort_tensors()
        except (TypeError, AttributeError, re.error) as error:
            raise self.error(f"has a damaged {ADAPTER_CONFIG}: {error}") from None
        if not self.changes:
            raise self.error("holds no tensors")

    @property
    def rank(self) -> int:
        return max(change.rank for change in self.changes.values())

    @property
    def swaps_experts_axes(self) -> bool:
        """Before 0.19, PEFT took every stack of experts to be [experts, in, out]."""
        return [int(part) for part in re.findall(r"\d+", str(self._config.get("peft_version")))[:2]] < [0, 19]

    @property
    def keeps_tying(self) -> bool:
        return bool(self._config.get("ensure_weight_tying"))

    def vocab_size(self) -> int | None:
        """If the folder brings a whole table or head, which may have grown."""
        ends = (change for name, change in self.changes.items() if is_vocabulary(name))
        return next((each.replacement.shape[0] for each in ends if each.replacement and each.replacement.shape), None)

    def check_finite(self) -> None:
        for change in self.changes.values():
            for tensor in filter(None, (change.a, change.b, change.magnitude, change.tokens and change.tokens[1])):
                if not np.isfinite(tensor.read(dtype=np.float32)).all():
                    raise self.error(f"has values that are not finite in {tensor.name}")

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"the adapter {self.name} {problem}")

    def _refuse_variants(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self.error(f"has the peft_type {config.get('peft_type')!r}, and only LORA is supported")
        for key, value in config.items():
            if value and (key in _VARIANTS or (key.endswith("_config") and key not in _ONLY_FOR_TRAINING)):
                raise self.error(f"sets {key}, which is not supported")
        if _ALTERS_THE_BASE.fullmatch(start := str(config.get("init_lora_weights"))):
            raise self.error(f"has init_lora_weights={start}, which alters the base; have PEFT save it as a plain LoRA")

    def _sort_tensors(self) -> None:
        for tensor in self._left.values():
            if tensor.dtype.name not in FLOATS:
                raise self.error(f"has {tensor.name} of the type {tensor.dtype}, which is not a float")
        for found in filter(None, map(_FACTOR.fullmatch, list(self._left))):
            self._add_pair(module=found[1], wrappers=found[2], is_table=found[3] == "embedding_A")
        for name, tensor in self._left.items():
            if name.endswith(_TOKENS):
                module = name.removesuffix(_TOKENS)
                self._change(f"{module}.weight").tokens = self._token_ids(module, tensor), tensor
            elif ".lora_" in name:
                raise self.error(f"has {tensor.name}, which is no part of a pair of lora_A and lora_B")
            else:
                change = self._change(re.sub(r"\.(token_adapter|base_layer)(?=\.)", "", name))
                change.replacement, change.in_place = tensor, ".base_layer." in name

    def _add_pair(self, module: str, wrappers: str, is_table: bool) -> None:
        home = f"{module}{wrappers}.lora_"
        a = self._left.pop(home + ("embedding_A" if is_table else "A.weight"))
        b = self._left.pop(home + ("embedding_B" if is_table else "B.weight"), None)
        stacked = module.endswith(".experts")
        path = self._stacked_parameter(module, wrappers.count(".")) if stacked else module
        rank, alpha = self._setting("rank_pattern", "r", path), self._setting("alpha_pattern", "lora_alpha", path)
        if b is None or len(a.shape) != 2 or len(b.shape) != 2 or a.shape[0] != b.shape[1]:
            raise self.error(f"has no matrix lora_B that fits {a.name}")
        if type(rank) is not int or rank < 1 or (a.shape[0] % rank if stacked else a.shape[0] != rank):
            raise self.error(f"gives {path} the rank {rank!r}, but {a.name} has the shape {list(a.shape)}")
        if not math.isfinite(alpha):
            raise self.error(f"gives {path} a lora_alpha of {alpha}")
        change = self._change(path if stacked else f"{path}.weight")
        change.a, change.b, change.rank, change.is_table = a, b, rank, is_table
        change.scale = alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)
        if self._config.get("use_dora"):
            change.magnitude = self._left.pop(home + "magnitude_vector", None)
            if change.magnitude is None or change.magnitude.shape != b.shape[:1]:
                raise self.error(f"sets use_dora, but has no lora_magnitude_vector that fits {path}")
        if bias := self._left.pop(home + "B.bias", None):
            added = self._change(f"{path}.bias")
            added.b, added.scale = bias, change.scale

    def _stacked_parameter(self, module: str, depth: int) -> str:
        """Each targeted parameter wraps the module once more, so the last is the outermost."""
        targets = self._config.get("target_parameters") or ()
        paths = [f"{module}.{name}" for name in _STACKED]
        targeted = [path for path in paths if any(f".{path}".endswith(f".{target}") for target in targets)]
        if depth >= len(targeted):
            raise self.error(f"has factors for {module} that its target_parameters do not account for")
        return targeted[-1 - depth]

    def _setting(self, patterns: str, key: str, path: str) -> Any:
        for pattern, value in (self._config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", path.removeprefix(self._added_root)):
                return value
        return self._config.get(key, 8)

    def _token_ids(self, module: str, rows: Source) -> list[int]:
        ids = self._config.get("trainable_token_indices")
        if isinstance(ids, dict):  # a tied head has the ids of its table
            ids = next((own for name, own in ids.items() if module.endswith(name)), next(iter(ids.values()), None))
        if not isinstance(ids, list) or len(ids) != len(rows.read()) or any(type(each) is not int for each in ids):
            raise self.error(f"has no trainable_token_indices that fit {rows.name}")
        return ids

    def _change(self, name: str) -> Change:
        return self.changes.setdefault(name, Change())


def is_vocabulary(name: str) -> bool:
    return name.endswith(("embed_tokens.weight", "backbone.embeddings.weight", "lm_head.weight"))


def _lacks_root(stored: str) -> bool:
    """A decoder that was adapted by itself has no `model.` in front of its names, nor in its patterns."""
    return stored.removeprefix(_WRAPPER).startswith(("layers.", "embed_tokens.", "norm."))


def _model_name(stored: str) -> str:
    name = stored.removeprefix(_WRAPPER)
    return f"model.{name}" if _lacks_root(stored) else name
