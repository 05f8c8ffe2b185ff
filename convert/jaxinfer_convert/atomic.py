"""Make a folder appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxinfer_convert.files import CheckpointError


def check_vacant(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists; remove it, or choose another name")
    if out.is_mount():
        raise CheckpointError(f"{out} is a mount point, which cannot be replaced; name a new folder inside it")


@contextmanager
def new_folder(out: Path, size: int) -> Iterator[Path]:
    """Yield a hidden folder beside `out` with room for `size` bytes, and rename it to `out` if the block succeeds.

    If the process is killed the hidden folder stays, and the next attempt clears it.
    """
    out = out.resolve()
    check_vacant(out)
    draft = out.with_name(f".{out.name}.partial")
    draft.mkdir(parents=True, exist_ok=True)
    with _opened(draft) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CheckpointError(f"another process is writing {out}; wait for it, or choose another name") from None
        except OSError:
            pass  # some network file systems have no locks
        try:
            for stale in draft.iterdir():
                shutil.rmtree(stale) if stale.is_dir() and not stale.is_symlink() else stale.unlink()
            if (free := shutil.disk_usage(draft).free) < size:
                raise CheckpointError(f"{out} needs {size / 1e9:.2f} GB, but its disk has {free / 1e9:.2f} GB free")
            yield draft
            for path in (*draft.rglob("*"), draft):
                _flush(path)
            draft.rename(out)  # fails, rather than replace a folder that has been filled meanwhile
        except BaseException:
            shutil.rmtree(draft, ignore_errors=True)
            raise
    _flush(out.parent)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _flush(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
