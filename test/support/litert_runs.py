"""Helpers that compare a model on LiteRT with ONNX Runtime, at several input sizes."""

import numpy as np

import opt_tool
from opt_tool.checking.runners import open_runner
from support.round_trips import run_model


def open_litert_runner(proto):
    return open_runner(opt_tool.compile(opt_tool.load(proto)).module, "tflite")


def assert_litert_matches(proto, *feed_sets):
    """Compare LiteRT with ONNX Runtime on `feed_sets`, resizing a single interpreter."""
    with open_litert_runner(proto) as runner:
        for feeds in feed_sets:
            array_feeds = {name: np.asarray(value) for name, value in feeds.items()}
            actual_outputs = runner.run_in_original_order(array_feeds)
            for output, expected_array in zip(
                proto.graph.output, run_model(proto, array_feeds), strict=True
            ):
                np.testing.assert_allclose(
                    actual_outputs[output.name], expected_array, rtol=1e-4, atol=1e-5, strict=True
                )


def make_normal_array(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def run_tflite(proto, feeds):
    """Return the outputs of `proto` on LiteRT. All tensors are in ONNX order."""
    with open_litert_runner(proto) as runner:
        output_by_name = runner.run_in_original_order(feeds)
    return [output_by_name[output.name] for output in proto.graph.output]
