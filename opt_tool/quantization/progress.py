"""Progress bars for the long-running steps of quantization."""

import threading
from collections.abc import Callable

from tqdm import tqdm

type ProgressFactory = Callable[[str, int | None], tqdm]
"""Takes the name of a step and its iteration count, or None if the count is unknown."""

_DISPLAY_DELAY_SECONDS = 0.5


class _ProgressBar(tqdm):  # type: ignore[misc]
    monitor_interval = 0  # no background thread


# The default lock is a process semaphore, which would be reported as leaked at exit.
_ProgressBar.set_lock(threading.RLock())


def make_progress_factory(*, is_visible: bool) -> ProgressFactory:
    return lambda step_name, iteration_count: _ProgressBar(
        desc=f"opt-tool: {step_name}",
        total=iteration_count,
        leave=False,
        delay=_DISPLAY_DELAY_SECONDS,
        disable=not is_visible,
    )
