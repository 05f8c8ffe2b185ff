"""When each case of a test runs: in `make test`, only in CI, or only when asked for with `-m exhaustive`."""

import pytest


def tier(name, quick=(), slow=()):
    """The marks of one case."""
    return () if name in quick else (pytest.mark.slow if name in slow else pytest.mark.exhaustive,)


def tiers(names, quick=(), slow=()):
    return [pytest.param(name, marks=tier(name, quick, slow)) for name in names]
