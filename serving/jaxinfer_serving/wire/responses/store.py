"""Stored responses. They are kept as JSON, so that the bound on memory counts what they really take."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from jaxinfer.errors import InvalidRequest
from jaxinfer_serving.memory import Memory
from jaxinfer_serving.wire.codec import MAX_BODY_BYTES
from jaxinfer_serving.wire.errors import StatusError
from jaxinfer_serving.wire.responses.items import Item, ItemReference, WholeItem

_ITEMS: TypeAdapter[list[Any]] = TypeAdapter(list[Item])
_NOT_HELD = "is not held: it was not stored, or has been deleted or displaced by newer ones"


class Stored(NamedTuple):
    reply: bytes
    history: tuple[bytes, ...]  # JSON lists of items, from the first ancestor's input to this one's output
    item_ids: tuple[str, ...]


class ResponseStore:
    """A response holds its ancestors' items itself, so it outlives them."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def items(self, previous_id: str | None, given: Sequence[Item]) -> list[WholeItem]:
        """Those of the previous response, then those given, with each reference replaced by its item."""
        items = [item for listed in self._history(previous_id) for item in _read(listed)]
        referenced_bytes = 0
        for item in given:
            if not isinstance(item, ItemReference):
                items.append(item)
                continue
            if (listed := self._memory.get(("item", item.id))) is None:
                raise InvalidRequest(f"input refers to item {item.id!r:.80}, which {_NOT_HELD}", "input")
            if (referenced_bytes := referenced_bytes + len(listed)) > MAX_BODY_BYTES:
                raise InvalidRequest(f"input refers to more than {MAX_BODY_BYTES >> 20} MiB of items", "input")
            items += _read(listed)
        return items

    @staticmethod
    def pack(items: list[WholeItem]) -> bytes:
        return _ITEMS.dump_json(items)

    def keep(self, packed_input: bytes, response_id: str, reply: bytes, output: Mapping[str, str]) -> None:
        history = [packed_input]
        for item_id, item in output.items():
            history.append(listed := f"[{item}]".encode())
            self._memory.put(("item", item_id), listed, len(listed))
        stored = Stored(reply, tuple(history), tuple(output))
        self._memory.put(("response", response_id), stored, len(reply) + sum(map(len, history)))

    def get(self, response_id: str) -> Stored:
        if (stored := self._memory.get(("response", response_id))) is None:
            raise StatusError(404, f"response {response_id!r:.80} {_NOT_HELD}", "response_id")
        return stored

    def delete(self, response_id: str) -> None:
        for item_id in self.get(response_id).item_ids:
            self._memory.pop(("item", item_id))
        self._memory.pop(("response", response_id))

    def _history(self, response_id: str | None) -> Sequence[bytes]:
        try:
            return self.get(response_id).history if response_id else ()
        except StatusError as error:
            raise InvalidRequest(str(error), "previous_response_id", "previous_response_not_found") from None


def _read(listed: bytes) -> list[WholeItem]:
    return _ITEMS.validate_python(json.loads(listed))
