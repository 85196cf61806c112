"""The `opt-tool` command."""

from opt_tool.cli.entry_point import main, run

__all__ = ["main", "run"]
