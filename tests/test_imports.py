"""Imports go one way. This reads the source, so it also sees those inside functions and under TYPE_CHECKING."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PACKAGES = (ROOT / "convert" / "jaxinfer_convert", ROOT / "jaxinfer", ROOT / "serving" / "jaxinfer_serving")

# Each part, and those directly beneath it. It may import those, and whatever they may import.
BENEATH = {
    "jaxinfer_convert": set(),
    "cache": set(),
    "errors": set(),
    "speculation": set(),
    "exiting": set(),
    "progress": set(),
    "weight_options": {"errors"},
    "parallel": {"errors"},
    "sampling": {"errors"},
    "kernels": {"errors", "jaxinfer_convert"},
    "layers": {"cache", "kernels", "parallel"},
    "models": {"layers", "progress", "weight_options"},
    "engine": {"exiting", "models", "sampling", "speculation"},
    "doctor": {"engine"},
    "plan": {"engine"},
    "text": {"engine"},
    "llm": {"text"},
    "tunix": {"llm"},
    "jaxinfer": {"llm"},  # its `__init__`
    "jaxinfer_serving": {"doctor", "jaxinfer", "plan"},
}


def allowed(part):
    return {part}.union(*map(allowed, BENEATH[part]))


def part_of(dotted):
    """A child of `jaxinfer`, or else the whole package."""
    package, _, rest = dotted.partition(".")
    child = rest.partition(".")[0]
    is_module = package == "jaxinfer" and child in {path.stem for path in (ROOT / package).glob("[!_]*")}
    return child if is_module else package


def imported_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"the import of .{node.module} is relative; give its whole name"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", PACKAGES, ids=lambda folder: folder.name)
def test_each_part_imports_only_what_is_beneath_it(folder):
    against_the_grain = []
    for file in folder.rglob("*.py"):
        module = ".".join(file.relative_to(folder.parent).with_suffix("").parts)
        assert part_of(module) in BENEATH, f"give {part_of(module)} its place in BENEATH"
        ours = [name for name in imported_names(file.read_bytes()) if name.startswith("jaxinfer")]
        against_the_grain += [(module, name) for name in ours if part_of(name) not in allowed(part_of(module))]
    assert not against_the_grain
