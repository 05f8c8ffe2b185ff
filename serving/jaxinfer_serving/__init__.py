"""The front ends of jaxinfer: the HTTP server, batch jobs and the `jaxinfer` command."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("jaxinfer")
    except metadata.PackageNotFoundError:
        return "(not installed)"
