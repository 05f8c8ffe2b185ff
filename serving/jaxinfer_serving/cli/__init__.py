"""The `jaxinfer` command."""

from jaxinfer_serving.cli.commands import main

__all__ = ["main"]
