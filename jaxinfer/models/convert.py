"""Convert a Hugging Face checkpoint into a self-contained Orbax one."""

import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax.sharding import AbstractMesh
from jaxinfer_convert import CheckpointError, locate
from jaxinfer_convert.atomic import check_vacant, new_folder
from jaxinfer_convert.files import SIDE_FILES
from jaxinfer_convert.orbax_folder import stored_arrays, write_converted
from jaxinfer_convert.quantized.lazy import as_quantized
from jaxinfer_convert.tensor import Tensor

from jaxinfer.kernels import Kernels
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.models.decoder import Decoder
from jaxinfer.models.loading import log_notices, open_weights, read_config
from jaxinfer.models.quantization import with_quantizer
from jaxinfer.parallel.mesh import EXPERT, TENSOR
from jaxinfer.progress import track
from jaxinfer.weight_options import check_revision, skip_patterns


def convert(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    revision: str | None = None,
    quantize: str | None = None,
    quantize_skip: Sequence[str] = (),
    dry_run: bool = False,
    progress: bool = False,
) -> list[str]:
    """Write `model` to the new folder `out`, or with `dry_run` write nothing. Returns the name mapping, as lines."""
    if "://" in os.fspath(out):
        raise CheckpointError(f"{out} is not a local folder; convert to a local one, then copy it")
    check_revision(revision)
    skip = skip_patterns(quantize, quantize_skip)
    target = Path(out).expanduser()
    if not dry_run:
        check_vacant(target.resolve())
    source = locate(model, revision)
    folder = source.folder
    config = with_quantizer(read_config(folder), quantize, skip)
    source.check_disk()
    source.download(progress)
    weights = open_weights(folder, config)
    # Building a decoder is what takes the canonical tensors. They do not depend on the mesh or the kernels.
    Decoder(config, weights, AbstractMesh((1, 1), (EXPERT, TENSOR)), Kernels(Hardware("cpu"), "float32"))
    log_notices(config, weights)
    tensors, notes = weights.taken, {}
    if quantizer := config.quantizer:
        tensors = {name: quantizer(name, tensor) for name, tensor in tensors.items()}
        notes = {"quantize": quantizer.kind, "quantize_skip": quantizer.skip}
    if not dry_run:
        places = [folder, folder / config.vision.folder] if config.vision and config.vision.folder else [folder]
        files = [file.relative_to(folder) for place in places for name in SIDE_FILES for file in place.glob(name)]
        _write(target, tensors, notes, folder, files, progress)
    mapping = [f"{_origin(each)} -> {name} {_type(each)}" for name, each in tensors.items()]
    return mapping + [f"{name} -> dropped" for name in weights.unused()]


def _write(
    out: Path,
    tensors: Mapping[str, Tensor],
    notes: Mapping[str, object],
    folder: Path,
    files: list[Path],
    progress: bool,
) -> None:
    arrays = stored_arrays(tensors).values()
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    bar = iter(track(range(len(arrays)), len(arrays), "Converting", progress))
    try:
        with new_folder(out, size) as draft:
            next(bar)  # an item counts as done once the next is asked for
            write_converted(draft, tensors, notes, lambda: next(bar, None))
            for file in reversed(files):  # config.json comes last, so that no unfinished folder passes for a model
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / file, draft / file)
    except OSError as error:
        raise CheckpointError(f"{out} could not be written: {error.strerror or error}") from None


def _type(tensor: Tensor) -> str:
    weight = as_quantized(tensor)
    return f"{list(tensor.shape)} {weight}" if weight else f"{tensor.dtype}{list(tensor.shape)}"


def _origin(tensor: Tensor) -> str:
    first, *others = tensor.sources
    return re.sub(r"(?<=experts\.)0(?=\.)", f"{{0..{len(others)}}}", first.name) if others else first.name
