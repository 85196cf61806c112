"""Selects the report's renderer by file extension."""

import json
from collections.abc import Callable
from pathlib import Path

from opt_tool.dialects.core.diagnostics import UsageError
from opt_tool.formats import get_extension
from opt_tool.model import Model
from opt_tool.reporting.summary import build_report


def _render_json(model: Model, title: str) -> str:
    return json.dumps(build_report(model), indent=2, ensure_ascii=False) + "\n"


def _render_html(model: Model, title: str) -> str:
    from opt_tool.reporting.page import render_page

    return render_page(model, title)


_RENDERERS_BY_EXTENSION = {"json": _render_json, "html": _render_html}


def get_renderer(report_path: Path) -> Callable[[Model, str], str]:
    extension = get_extension(report_path) or "json"  # /dev/stdout has no extension
    if extension not in _RENDERERS_BY_EXTENSION:
        extensions_text = " or .".join(_RENDERERS_BY_EXTENSION)
        raise UsageError(f"the --report path must end in .{extensions_text}: '{report_path}'")
    return _RENDERERS_BY_EXTENSION[extension]
