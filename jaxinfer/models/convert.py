"""Convert a Hugging Face checkpoint into a self-contained Orbax one, or either into safetensors."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from jax.sharding import AbstractMesh
from jaxinfer_convert import CheckpointError, locate
from jaxinfer_convert.atomic import check_vacant, new_folder
from jaxinfer_convert.files import SIDE_FILES
from jaxinfer_convert.orbax_folder import stored_arrays, write_converted
from jaxinfer_convert.quantized.lazy import as_quantized
from jaxinfer_convert.rules import Weights
from jaxinfer_convert.safetensors_file import write_safetensors
from jaxinfer_convert.tensor import Tensor

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.export import check_exportable, checkpoint_tensors, exported_config
from jaxinfer.models.loading import log_notices, open_weights, read_config
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import EXPERT, TENSOR
from jaxinfer.progress import track
from jaxinfer.weight_options import check_revision, skip_patterns

CONFIG = Path("config.json")


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    revision: str | None = None,
    base_model: str | None = None,
    quantize: str | None = None,
    quantize_skip: Sequence[str] = (),
    to: str = "orbax",
    dry_run: bool = False,
    progress: bool = False,
) -> list[str]:
    """Write `model` to the new folder `out`, or with `dry_run` write nothing. Returns the name mapping, as lines."""
    target = local_target(out)
    if to not in ("orbax", "safetensors"):
        raise InvalidOption(f"to={to!r} is not known; use orbax or safetensors")
    if to == "safetensors" and quantize:
        raise InvalidOption(f"transformers cannot read what quantize={quantize} makes; leave it out, or write Orbax")
    check_revision(revision)
    skip = skip_patterns(quantize, quantize_skip)
    if not dry_run:
        check_vacant(target.resolve())
    source = locate(model, revision, base_model)
    folder = source.folder
    config = with_quantizer(read_config(folder), quantize, skip)
    if to == "safetensors":
        check_exportable(config)
    source.check_disk()
    source.download(progress)
    weights = open_weights(folder, config)
    # Building a decoder is what takes the canonical tensors. They do not depend on the mesh or the kernels.
    Decoder(config, weights, AbstractMesh((1, 1), (EXPERT, TENSOR)), Kernels(Hardware("cpu"), "float32"))
    log_notices(config, weights)
    if to == "safetensors":
        return _export(target, weights, folder, config, dry_run, progress)
    tensors, notes = weights.taken, {}
    if quantizer := config.quantizer:
        tensors = {name: quantizer(name, tensor) for name, tensor in tensors.items()}
        notes = {"quantize": quantizer.kind, "quantize_skip": quantizer.skip}
    if not dry_run:
        write_orbax(target, tensors, notes, folder, config, progress)
    mapping = [f"{_origin(each)} -> {name} {_type(each)}" for name, each in tensors.items()]
    return mapping + [f"{name} -> dropped" for name in weights.unused()]


def write_orbax(
    out: Path,
    tensors: Mapping[str, Tensor],
    notes: Mapping[str, object],
    folder: Path,
    config: ModelConfig,
    progress: bool,
) -> None:
    """A converted folder, with the config and the tokenizer of the model in `folder`."""
    files = _side_files(folder, config)
    with _writing(out, stored_arrays(tensors), files, progress) as (draft, on_written):
        write_converted(draft, tensors, notes, on_written)


def local_target(out: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(out):
        raise CheckpointError(f"{out} is not a local folder; write to a local one, then copy it")
    return Path(out).expanduser()


def _export(out: Path, weights: Weights, folder: Path, config: ModelConfig, dry_run: bool, progress: bool) -> list[str]:
    tensors = checkpoint_tensors(config, weights)
    if not dry_run:
        files = _side_files(folder, config) | {CONFIG: exported_config(folder, config, weights.taken).encode()}
        files.pop(Path("quantize_config.json"), None)
        with _writing(out, tensors, files, progress) as (draft, on_written):
            write_safetensors(draft, tensors, on_written)
    return [f"{name} {tensor.dtype}{list(tensor.shape)}" for name, tensor in tensors.items()]


def _side_files(folder: Path, config: ModelConfig) -> dict[Path, bytes]:
    places = [folder, folder / config.vision.folder] if config.vision and config.vision.folder else [folder]
    if not (folder / CONFIG).exists():
        raise CheckpointError(f"{folder / CONFIG} is gone; put the model's config and tokenizer back, to be copied")
    files = [file for place in places for name in SIDE_FILES for file in place.glob(name)]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@contextmanager
def _writing(
    out: Path, arrays: Mapping[str, Tensor], files: Mapping[Path, bytes], progress: bool
) -> Iterator[tuple[Path, Callable[[], object]]]:
    """The folder to write the `arrays` in, and what to call after each. The `files` follow them."""
    bar = iter(track(range(len(arrays)), len(arrays), "Writing weights", progress))
    try:
        with new_folder(out, sum(array.nbytes for array in arrays.values())) as draft:
            next(bar)  # an item counts as done once the next is asked for
            yield draft, lambda: next(bar, None)
            for file in reversed(list(files)):  # config.json comes last, so no unfinished folder passes for a model
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                (draft / file).write_bytes(files[file])
    except OSError as error:
        raise CheckpointError(f"{out} could not be written: {error.strerror or error}") from None


def _type(tensor: Tensor) -> str:
    weight = as_quantized(tensor)
    return f"{list(tensor.shape)} {weight}" if weight else f"{tensor.dtype}{list(tensor.shape)}"


def _origin(tensor: Tensor) -> str:
    first, *others = tensor.sources
    return re.sub(r"(?<=experts\.)0(?=\.)", f"{{0..{len(others)}}}", first.name) if others else first.name
