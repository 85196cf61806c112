"""A cache of the bytecode that `dataclasses` compiles.

Compiling the generated methods of about 300 dataclasses takes 25% of the import time. Classes
with equal fields have equal source text, which is compiled only once.
"""

import dataclasses
from functools import cache
from types import CodeType
from typing import Any


def install_dataclass_cache() -> None:
    """Shadow the builtin `exec` in `dataclasses`, for the rest of the process."""
    vars(dataclasses)["exec"] = _execute_cached_code


def _execute_cached_code(source: str | CodeType, *namespaces: Any, **options: Any) -> None:
    exec(_compile_source(source) if isinstance(source, str) else source, *namespaces, **options)


@cache
def _compile_source(source: str) -> CodeType:
    return compile(source, "<string>", "exec", dont_inherit=True)
