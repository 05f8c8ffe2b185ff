"""The kinds of item in a response's output. Each writes the events from its beginning to its end.

An item's logprobs can run to megabytes and are repeated in four events, so items are passed around as JSON text.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence

from jaxinfer.text.results import TokenLogprob
from jaxinfer_serving.wire.codec import encode, splice
from jaxinfer_serving.wire.replies import token_logprobs
from jaxinfer_serving.wire.responses.tools import CUSTOM_INPUT
from jaxinfer_serving.wire.translation import Json, named_event, read_arguments


def numbered_event(kind: str, numbers: Iterator[int], fields: Json, **encoded: str) -> str:
    data = splice({"type": f"response.{kind}", "sequence_number": next(numbers), **fields}, **encoded)
    return f"event: response.{kind}\ndata: {data}\n\n"


class OutputItem:
    type: str
    id_prefix: str
    stream: str  # what its delta events are named after

    def __init__(self, index: int, numbers: Iterator[int], fields: Mapping[str, str]) -> None:
        self.id = f"{self.id_prefix}_{uuid.uuid4().hex}"
        self._index, self._numbers = index, numbers
        self._fields = {"id": self.id, "type": self.type, **fields}
        self._pieces: list[str] = []
        # Deltas differ only in their number and their text, so what comes before those is encoded once.
        self._delta_head = named_event(f"response.{self.stream}.delta", **self._place()).removesuffix("}\n\n")

    def begin(self) -> str:
        return self._about_item("added", splice({**self._fields, "status": "in_progress"}, **self._body(None)))

    def add(self, text: str) -> str:
        self._pieces.append(text)
        return self._delta(text)

    def end(self, status: str) -> tuple[str, str]:
        """The whole item, and its last events."""
        text = self._text()
        item = splice({**self._fields, "status": status}, **self._body(text))
        return item, self._ending(text) + self._about_item("done", item)

    def _text(self) -> str:
        return "".join(self._pieces)

    def _place(self) -> Json:
        return {"item_id": self.id, "output_index": self._index}

    def _delta(self, text: str, more: str = "") -> str:
        return f'{self._delta_head},"sequence_number":{next(self._numbers)},"delta":{encode(text)}{more}}}\n\n'

    def _about_item(self, change: str, item: str) -> str:
        return numbered_event(f"output_item.{change}", self._numbers, {"output_index": self._index}, item=item)

    def _event(self, kind: str, **encoded: str) -> str:
        return numbered_event(kind, self._numbers, self._place(), **encoded)

    def _body(self, text: str | None) -> dict[str, str]:
        """The members that hold the text, each as JSON. `text` is None before there is any."""
        raise NotImplementedError

    def _ending(self, text: str) -> str:
        raise NotImplementedError


class _OnePart(OutputItem):
    """An item whose text is the one part of its `content`."""

    def begin(self) -> str:
        return super().begin() + self._event("content_part.added", part=self._part(""))

    def _place(self) -> Json:
        return super()._place() | {"content_index": 0}

    def _body(self, text: str | None) -> dict[str, str]:
        return {"content": "[]" if text is None else f"[{self._part(text)}]"}

    def _ending(self, text: str) -> str:
        done = self._event(f"{self.stream}.done", **self._written(text))
        return done + self._event("content_part.done", part=self._part(text))

    def _written(self, text: str) -> dict[str, str]:
        return {"text": encode(text)}

    def _part(self, text: str) -> str:
        return splice({"type": self.stream}, **self._written(text))


class OutputReasoning(_OnePart):
    type, id_prefix, stream = "reasoning", "rs", "reasoning_text"

    def _body(self, text: str | None) -> dict[str, str]:
        return {"summary": "[]", **super()._body(text)}


class OutputMessage(_OnePart):
    type, id_prefix, stream = "message", "msg", "output_text"

    def __init__(self, index: int, numbers: Iterator[int], fields: Mapping[str, str]) -> None:
        super().__init__(index, numbers, {"role": "assistant", **fields})
        self._logprobs: list[str] = []

    def add(self, text: str, logprobs: Sequence[str] = ()) -> str:
        """`logprobs` are from `encode_logprobs`."""
        self._pieces.append(text)
        self._logprobs += logprobs
        return self._delta(text, f',"logprobs":[{",".join(logprobs)}]')

    def _written(self, text: str) -> dict[str, str]:
        return super()._written(text) | {"logprobs": f"[{','.join(self._logprobs)}]"}

    def _part(self, text: str) -> str:
        return splice({"type": self.stream, "annotations": []}, **self._written(text))


def encode_logprobs(entries: Sequence[TokenLogprob]) -> list[str]:
    return list(map(encode, token_logprobs(entries)))


class FunctionCall(OutputItem):
    type, id_prefix, stream = "function_call", "fc", "function_call_arguments"

    def _body(self, text: str | None) -> dict[str, str]:
        return {"arguments": encode(text or "")}

    def _ending(self, text: str) -> str:
        return self._event(f"{self.stream}.done", name=encode(self._fields["name"]), **self._body(text))


class CustomCall(FunctionCall):
    """The model writes the input as a string in JSON, so it is sent in one piece, once that is decoded."""

    type, id_prefix, stream = "custom_tool_call", "ctc", "custom_tool_call_input"

    def add(self, text: str) -> str:
        self._pieces.append(text)
        return ""

    def _text(self) -> str:
        arguments = super()._text()
        text = read_arguments(arguments).get(CUSTOM_INPUT)
        return text if isinstance(text, str) else arguments

    def _body(self, text: str | None) -> dict[str, str]:
        return {"input": encode(text or "")}

    def _ending(self, text: str) -> str:
        return self._delta(text) + self._event(f"{self.stream}.done", **self._body(text))
