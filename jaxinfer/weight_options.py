"""Checks of the options that say which weights to read and how to round them. Loading and converting share them."""

from collections.abc import Sequence

from jaxinfer.errors import InvalidOption

QUANTIZATIONS = ("int8", "int4")


def check_revision(revision: str | None) -> None:
    if revision is not None and not (isinstance(revision, str) and revision):
        raise InvalidOption(f"revision={revision!r} must be the name of a branch, a tag or a commit")


def skip_patterns(quantize: str | None, quantize_skip: str | Sequence[str]) -> tuple[str, ...]:
    """Check the two options together, and give `quantize_skip` as a tuple."""
    if quantize is not None and quantize not in QUANTIZATIONS:
        raise InvalidOption(f"quantize={quantize!r} is not known; use {' or '.join(QUANTIZATIONS)}")
    skip = (quantize_skip,) if isinstance(quantize_skip, str) else quantize_skip
    if not isinstance(skip, list | tuple) or not all(isinstance(pattern, str) for pattern in skip):
        raise InvalidOption(f"quantize_skip={skip!r} must be a pattern or a list of patterns")
    if skip and quantize is None:
        raise InvalidOption(f"quantize_skip={list(skip)} does nothing alone; add quantize=int8 or int4")
    return tuple(skip)
