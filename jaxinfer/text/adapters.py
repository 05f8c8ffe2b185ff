"""Giving each prompt of a request its adapter."""

from collections.abc import Sequence
from dataclasses import replace

from jaxinfer.engine.adapters.library import Library
from jaxinfer.text.checks import refuse
from jaxinfer.text.choice import ChoiceSpec

Lora = str | Sequence[str | None] | None
"""An adapter's name, or None for the base: one for all the prompts, or one for each."""


def names_for(prompts: int, lora: Lora, library: Library, param: str = "lora") -> list[str | None]:
    names: list = list(lora) if isinstance(lora, list | tuple) else [lora] * prompts
    for name in names:
        if name is not None:
            library.get(name, param)
    if len(names) != prompts and any(names):
        raise refuse(param, f"has {len(names)} entries for {prompts} prompts; give one for each, or one for all")
    return names if any(names) else [None] * prompts


def with_adapters(specs: Sequence[ChoiceSpec], lora: Lora, library: Library, param: str = "lora") -> list[ChoiceSpec]:
    """`specs` are each prompt's choices in turn."""
    if lora is None:
        return list(specs)
    names = iter(names_for(sum(spec.request.choice == 0 for spec in specs), lora, library, param))
    adapted, name = [], None
    for spec in specs:
        name = next(names) if spec.request.choice == 0 else name
        adapted.append(replace(spec, request=replace(spec.request, lora=name)))
    return adapted
