"""Times the steps of a run, and displays the current step after `DISPLAY_DELAY_SECONDS`."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

DISPLAY_DELAY_SECONDS = 2.0
_REFRESH_INTERVAL_SECONDS = 0.25
_CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self) -> None:
        self._start_time = perf_counter()
        self._step_durations: list[tuple[str, float]] = []

    @contextmanager
    def track_step(self, step_name: str, *, has_status_line: bool = True) -> Iterator[None]:
        """Time the step `step_name`. Its status line is cleared on exit, before any diagnostic."""
        start_time, stop_event, display_thread = perf_counter(), threading.Event(), None
        if has_status_line and sys.stderr.isatty():
            display_thread = threading.Thread(
                target=self._display_step, args=(step_name, stop_event), daemon=True
            )
            display_thread.start()
        try:
            yield
        finally:
            self._step_durations.append((step_name, perf_counter() - start_time))
            stop_event.set()
            if display_thread is not None:
                display_thread.join()

    def _display_step(self, step_name: str, stop_event: threading.Event) -> None:
        is_displayed = False
        while True:
            if (elapsed_seconds := perf_counter() - self._start_time) >= DISPLAY_DELAY_SECONDS:
                status_line = f"{_CLEAR_LINE}opt-tool: {step_name} ({elapsed_seconds:.0f} s)"
                print(status_line, end="", file=sys.stderr, flush=True)
                is_displayed = True
            if stop_event.wait(_REFRESH_INTERVAL_SECONDS):
                break
        if is_displayed:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def format_timings(self) -> str:
        timings = [*self._step_durations, ("total", perf_counter() - self._start_time)]
        return "\n".join(f"{seconds:8.3f} s  {name}" for name, seconds in timings)
