"""Ways to put a conversation in a shape that a template can show. Each leaves one that lacks its flaw as it is."""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, takewhile

from jaxinfer.text.chat.conversation import Message
from jaxinfer.text.chat.template import decode_arguments
from jaxinfer.text.parsing.calls import write_calls
from jaxinfer.text.parsing.formats import CHANNEL, END, MESSAGE, START, ToolFormat
from jaxinfer.text.tokenizer.guard import random_digits

Messages = list[Message]
Repair = Callable[[Messages], Messages]

_SYSTEM = ("system", "developer")
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")
_CARRIER = random_digits()
_CARRIED = re.compile(f"{_CARRIER}([0-9a-f]*)_")


def _joined(messages: Messages) -> Message:
    return replace(
        messages[0],
        text="\n\n".join(each.text for each in messages if each.text),
        reasoning="\n\n".join(each.reasoning for each in messages if each.reasoning),
        calls=[call for each in messages for call in each.calls],
        images=[image for each in messages for image in each.images],
    )


def join_neighbours(messages: Messages, roles: Sequence[str] = (*_SYSTEM, "user", "assistant")) -> Messages:
    joined: Messages = []
    for role, run in groupby(messages, lambda message: message.role):
        alike = list(run)
        joined += [_joined(alike)] if role in roles and len(alike) > 1 else alike
    return joined


def _opening(messages: Messages) -> Messages:
    return list(takewhile(lambda message: message.role in _SYSTEM, messages))


def join_opening_system(messages: Messages) -> Messages:
    opening = _opening(messages)
    return [_joined(opening), *messages[len(opening) :]] if opening else messages


def opening_system_as_user(messages: Messages) -> Messages:
    if not (count := len(_opening(messages))):
        return messages
    count += count < len(messages) and messages[count].role == "user"
    return [replace(_joined(messages[:count]), role="user"), *messages[count:]]


def system_as_user_unless_asked(messages: Messages) -> Messages:
    """For templates that show the system message only in a last message that is a user's."""
    return messages if not messages or messages[-1].role == "user" else opening_system_as_user(messages)


def late_system_as_user(messages: Messages, role: str) -> Messages:
    count = len(_opening(messages))
    return [
        *messages[:count],
        *(replace(each, role="user") if each.role == role else each for each in messages[count:]),
    ]


def without_empty_answers(messages: Messages) -> Messages:
    return [each for each in messages if each.role != "assistant" or each.text or each.calls]


def user_first(messages: Messages) -> Messages:
    count = len(_opening(messages))
    opens = count < len(messages) and messages[count].role == "assistant"
    return [*messages[:count], Message("user"), *messages[count:]] if opens else messages


def answer_results(messages: Messages, text: str) -> Messages:
    """Put a turn of the assistant's between a user's message and a call or a result before it."""
    answered: Messages = []
    for message in messages:
        if message.role == "user" and answered and (answered[-1].role == "tool" or answered[-1].calls):
            answered.append(Message("assistant", text))
        answered.append(message)
    return answered


def short_ids(messages: Messages) -> Messages:
    """Nine letters or digits. An id maps to the same one on every turn, so the prefix cache holds."""

    def short(given: str) -> str:
        return given if _SHORT_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]

    def shorten(place: int, message: Message) -> Message:
        calls = [replace(call, id=short(call.id or f"{place} {number}")) for number, call in enumerate(message.calls)]
        return replace(
            message, calls=calls or (), call_id=short(message.call_id or "") if message.role == "tool" else None
        )

    return [shorten(place, each) if each.calls or each.role == "tool" else each for place, each in enumerate(messages)]


def calls_as_text(messages: Messages, format: ToolFormat) -> Messages:
    def spell(message: Message) -> Message:
        calls = write_calls(
            format.syntaxes[0], [(call.name, decode_arguments(call.arguments)) for call in message.calls]
        )
        return replace(message, text=f"{message.text}\n{calls}" if message.text else calls, calls=())

    return [spell(message) if message.calls else message for message in messages]


def results_as_user(messages: Messages) -> Messages:
    """One message for each run of them, since many templates insist that the roles take turns."""
    spelled: Messages = []
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            spelled.append(
                Message("user", "\n".join(f"<tool_response>\n{each.text}\n</tool_response>" for each in run))
            )
        else:
            spelled += run
    return spelled


def one_call_a_turn(messages: Messages) -> Messages:
    return list(_one_call_a_turn(messages))


def _one_call_a_turn(messages: Messages) -> Iterator[Message]:
    """Each is followed by its own result: the one with its id, or else the next that answers no call of the turn."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(message.calls) < 2:
            yield message
            continue
        results = list(takewhile(lambda each: each.role == "tool", messages[place:]))
        place += len(results)
        ids = {call.id for call in message.calls}
        for number, call in enumerate(message.calls):
            yield Message("assistant", calls=[call]) if number else replace(message, calls=[call])
            own = [each for each in results if each.call_id == call.id] or [
                each for each in results if each.call_id not in ids
            ]
            if own:
                results.remove(own[0])
                yield own[0]
        yield from results


def text_before_calls(messages: Messages) -> Messages:
    """As a message of its own."""
    split: Messages = []
    for each in messages:
        split += [replace(each, calls=(), reasoning=""), replace(each, text="")] if each.calls and each.text else [each]
    return split


def carry_text_in_calls(messages: Messages) -> Messages:
    """Take the text beside calls through the template inside the first one's name. `unload_text` gets it out."""

    def carry(message: Message) -> Message:
        first, *rest = message.calls
        name = f"{_CARRIER}{message.text.encode(errors='surrogatepass').hex()}_{first.name}"
        return replace(message, text="", calls=[replace(first, name=name), *rest])

    return [carry(message) if message.calls and message.text else message for message in messages]


def unload_text(prompt: str, format: ToolFormat) -> str:
    """Put each carried text in front of its calls, where the model wrote it."""
    syntax = format.syntaxes[0]
    starts = (f"{START}assistant to=",) if format.harmony else (*syntax.markers, "{") if syntax.bare else syntax.markers
    *parts, last = _CARRIED.split(prompt)
    pieces = []
    for before, carried in zip(parts[::2], parts[1::2], strict=True):
        text = bytes.fromhex(carried).decode(errors="surrogatepass")
        text = f"{START}assistant{CHANNEL}commentary{MESSAGE}{text}{END}" if format.harmony else text + "\n"
        place = max(map(before.rfind, starts))  # with none, this is a result that repeats the name of its call
        pieces.append(before if place < 0 else before[:place] + text + before[place:])
    return "".join(pieces) + last
