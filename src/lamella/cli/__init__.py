"""The `lamella` command: parse, call the library, print."""

from lamella.cli.entry import main

__all__ = ["main"]
