"""Write checkpoints in the formats that the tiny ones do not use."""

import json
import pickle
import zipfile

from safetensors.numpy import save_file


def text(value):
    return pickle.BINUNICODE + len(value.encode()).to_bytes(4, "little") + value.encode()


def integer(value):
    return pickle.BININT + value.to_bytes(4, "little", signed=True)


def group(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def pickled_tensor(key, shape, strides, first=0):
    storage = group(text("storage"), b"ctorch\nFloatStorage\n", text(key), text("cpu"), integer(0)) + pickle.BINPERSID
    shape, strides = group(*map(integer, shape)), group(*map(integer, strides))
    arguments = group(storage, integer(first), shape, strides, pickle.NEWFALSE, pickle.EMPTY_DICT)
    return b"ctorch._utils\n_rebuild_tensor_v2\n" + arguments + pickle.REDUCE


def pickled_dict(items):
    pairs = b"".join(text(name) + value for name, value in items.items())
    return b"\x80\x02" + pickle.EMPTY_DICT + pickle.MARK + pairs + pickle.SETITEMS + pickle.STOP


def write_archive(path, entries):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(f"archive/{name}", data)
    return path


def write_torch_file(path, tensors):
    """Float32 tensors, laid out as `torch.save` does."""
    views = {name: pickled_tensor(name, each.shape, [n // 4 for n in each.strides]) for name, each in tensors.items()}
    storages = {f"data/{name}": each.tobytes() for name, each in tensors.items()}
    return write_archive(path, {"data.pkl": pickled_dict(views), **storages})


def write_shards(folder, file, tensors, count=3):
    """Deal the tensors out in turn, so that every fused parameter spans several files."""
    index = {name: file.replace(".", f"-{n % count + 1:05}-of-{count:05}.") for n, name in enumerate(tensors)}
    for shard in set(index.values()):
        part = {name: value for name, value in tensors.items() if index[name] == shard}
        write_torch_file(folder / shard, part) if file.endswith(".bin") else save_file(part, folder / shard)
    (folder / f"{file}.index.json").write_text(json.dumps({"weight_map": index}))
