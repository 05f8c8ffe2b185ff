"""The entry point: `python -m benchmarks [NAME [ARGUMENT ...]]`.

A benchmark is a module of this package, or a package with a `__main__`, that has a `main()`. The first line of its
docstring describes it. Only the one that runs is imported, since each needs other libraries.
"""

import ast
import sys
from importlib import import_module
from pathlib import Path

COMMAND = "python -m benchmarks"
FOLDER = Path(__file__).parent


def sources() -> dict[str, Path]:
    """Each benchmark's name, and the file that has its `main()`."""
    modules = {path.stem: path for path in FOLDER.glob("[!_]*.py")}
    packages = {path.parent.name: path for path in FOLDER.glob("*/__main__.py")}
    return dict(sorted((modules | packages).items()))


def summary(source: Path) -> str:
    docstring = ast.get_docstring(ast.parse(source.read_bytes())) or ""
    return docstring.partition("\n")[0]


def listing() -> str:
    lines = [f"  {name:14}{summary(source)}" for name, source in sources().items()]
    return "\n".join([f"usage: {COMMAND} NAME [ARGUMENT ...]", "", *lines, "", "NAME --help gives its arguments."])


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        return print(listing())
    if name not in sources():
        sys.exit(f"no benchmark is called {name}; use {', '.join(sources())}")
    module = ".".join(sources()[name].relative_to(FOLDER.parent).with_suffix("").parts)
    sys.argv = [f"{COMMAND} {name}", *arguments]
    import_module(module).main()


if __name__ == "__main__":
    main()
