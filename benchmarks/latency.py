"""Comparative latency measurement that tolerates system load."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from models import Arrays
from runtimes import LiteRTModel, LoadedModel

TRIAL_COUNT = 5  # the memory alignment of a .tflite file changes its latency by several percent
MIN_ROUND_COUNT = 3
SAMPLES_PER_ROUND = 3
MIN_TRIAL_SECONDS = 0.5
LATENCY_QUANTILE = 0.1  # noise only adds time, but the minimum has high variance

ModelLoader = Callable[[], LoadedModel]


def measure_latencies(
    tflite_files: Sequence[tuple[Path, Arrays]],
    peer_runtimes: Sequence[tuple[ModelLoader, Arrays]] = (),
) -> list[float]:
    """Return the CPU seconds per inference of each of `tflite_files`, then of `peer_runtimes`.

    Each item includes its feeds. The result is the median over the trials, which reload
    `tflite_files` and alternate the order of execution.
    """
    peer_models = [_initialize_model(load_model(), feeds) for load_model, feeds in peer_runtimes]
    trial_latencies = []
    for trial_index in range(TRIAL_COUNT):
        slice_step = (-1) ** trial_index
        tflite_models = [
            _initialize_model(LiteRTModel(path), feeds)
            for path, feeds in tflite_files[::slice_step]
        ][::slice_step]
        trial_latencies.append(
            _run_trial([*tflite_models, *peer_models][::slice_step])[::slice_step]
        )
    return [float(seconds) for seconds in np.median(trial_latencies, axis=0)]


def _initialize_model(model: LoadedModel, feeds: Arrays) -> LoadedModel:
    model.run_inference(feeds)  # packs the weights and sets the inputs
    return model


def _run_trial(models: list[LoadedModel]) -> list[float]:
    """Return the latency of each of `models`, interleaved so that load affects them equally."""
    samples_by_model: list[list[float]] = [[] for _ in models]
    deadline = time.perf_counter() + MIN_TRIAL_SECONDS
    round_count = 0
    while round_count < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        round_count += 1
        for model, samples in zip(models, samples_by_model, strict=True):
            model.repeat_inference()  # warms the caches after the previous model
            for _ in range(SAMPLES_PER_ROUND):
                # Process time includes any work that a runtime dispatches to another thread.
                start_seconds = time.process_time()
                model.repeat_inference()
                samples.append(time.process_time() - start_seconds)
    return [float(np.quantile(samples, LATENCY_QUANTILE)) for samples in samples_by_model]
