"""The adapters that requests may name. They are kept on the host, and go to a slot when a request needs them."""

import os
import threading
from typing import TYPE_CHECKING

from jaxinfer_convert.model_files import locate_adapter
from jaxinfer_convert.peft import Peft

from jaxinfer.engine.adapters.options import check_name
from jaxinfer.engine.adapters.slots import Adapter
from jaxinfer.errors import InvalidOption, InvalidRequest

if TYPE_CHECKING:
    from jaxinfer.engine.adapters.layout import AdapterLayout

DEFAULT_MOST = 256


class Library:
    """Thread-safe. A request keeps the adapter that it began with, whatever becomes of its name."""

    def __init__(self, layout: "AdapterLayout | None" = None, most: int | None = None) -> None:
        self._layout, self._most = layout, most or DEFAULT_MOST
        self._named: dict[str, Adapter] = {}
        self._lock = threading.Lock()

    @property
    def names(self) -> list[str]:
        return list(self._named)

    def get(self, name: str, param: str = "lora") -> Adapter:
        if not isinstance(name, str) or (adapter := self._named.get(name)) is None:
            advice = f"use one of {', '.join(self.names):.400}" if self._named else "leave it out"
            raise InvalidRequest(f"{param}={name!r:.80} names no loaded adapter; {advice}", param)
        return adapter

    def load(self, name: str, path: str | os.PathLike[str], replace: bool = False) -> None:
        if self._layout is None or self._layout.permanent:
            raise InvalidOption("this engine has no slots for adapters; start it with enable_lora=True or with lora")
        check_name(name)
        with self._lock:
            if name in self._named and not replace:
                raise InvalidOption(f"an adapter called {name} is loaded already; unload it first")
            if name not in self._named and len(self._named) >= self._most:
                raise InvalidOption(f"{self._most} adapters are loaded; unload one, or raise max_cpu_loras")
            self._named[name] = self._layout.read(Peft(locate_adapter(path), name))

    def remove(self, name: str) -> Adapter:
        with self._lock:
            self.get(name, "lora_name")
            return self._named.pop(name)
