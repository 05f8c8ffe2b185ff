"""An object store in memory, which takes the place of every driver for a bucket."""

import itertools
import sys
from pathlib import Path

import pytest
from fsspec import AbstractFileSystem


class Store(AbstractFileSystem):
    """Flat, as a real one is: any name is allowed, and a replaced object gets a new generation."""

    protocol = ("gs", "s3", "az")
    cachable = False

    def __init__(self):
        super().__init__()
        self.objects, self.downloads, self._generations = {}, [], itertools.count()
        self.ranges = []  # the name, start and end of each ranged read

    def upload(self, folder, files):
        for name, content in files.items():
            self.objects[f"{folder}/{name}"] = content, next(self._generations)
        return f"gs://{folder}"

    def info(self, path):
        if path not in self.objects:
            raise FileNotFoundError(path)
        content, generation = self.objects[path]
        return {"name": path, "type": "file", "size": len(content), "generation": generation}

    def find(self, path, detail):
        return {name: self.info(name) for name in self.objects if name.startswith(f"{path}/")}

    def get_file(self, source, target):
        self.downloads.append(source.rpartition("/")[2])
        Path(target).write_bytes(self.objects[source][0])

    def cat_file(self, path, start, end):
        self.ranges.append((path.rpartition("/")[2], start, end))
        return self.objects[path][0][start:end]


@pytest.fixture
def store(monkeypatch, tmp_path):
    instance = Store()
    driver = type("Driver", (Store,), {"__new__": lambda _: instance})
    for protocol in Store.protocol:
        monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, driver)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return instance
