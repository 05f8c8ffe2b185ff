"""Read a pickle of plain data without running it.

`pickle.Unpickler` with a restricted `find_class` still lets a file set attributes, allocate any amount of memory and
hash without end. This reader knows only the instructions that `torch.save` emits for a dictionary of tensors. It
imports nothing, and calls only the functions that its caller lists.
"""

import pickletools
from collections.abc import Callable, Mapping
from typing import Any

_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "NONE"}
_TUPLE_SIZES = {"EMPTY_TUPLE": 0, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


class UnsupportedFile(ValueError):
    """The file is well formed, but asks for something that this reader does not do."""


def unpickle(data: bytes, allowed: Mapping[str, Any], load_persistent: Callable[[Any], Any]) -> Any:
    """`allowed` maps each "module.name" that the pickle may mention to what stands in for it.

    A malformed pickle raises ValueError, LookupError or TypeError.
    """
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    def look_up(name: str) -> Any:
        if name not in allowed:
            raise UnsupportedFile(f"it refers to {name[:80]!r}")
        return allowed[name]

    for opcode, argument, _ in pickletools.genops(data):
        match opcode.name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name if name in _LITERALS:
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode.name == "NEWTRUE")
            case "MARK":
                marks.append(len(stack))
            case name if name in _TUPLE_SIZES:
                stack.append(tuple(pop(_TUPLE_SIZES[name])))
            case "TUPLE":
                stack.append(tuple(pop(len(stack) - marks.pop())))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = pop(2 if opcode.name == "SETITEM" else len(stack) - marks.pop())
                if type(stack[-1]) is not dict or any(type(key) is not str for key in items[::2]):
                    raise UnsupportedFile("it holds a mapping whose keys are not names")
                stack[-1].update(zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "GLOBAL":
                stack.append(look_up(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(look_up(".".join(pop(2))))
            case "BINPERSID":
                stack.append(load_persistent(stack.pop()))
            case "REDUCE":
                function, arguments = pop(2)
                stack.append(function(*arguments))  # nothing callable gets on the stack except from `allowed`
            case "BUILD":
                stack.pop()  # attributes, such as a state dict's `_metadata`
            case name:
                raise UnsupportedFile(f"it uses the pickle instruction {name}")
    return stack.pop()
