"""The distributions of the random operators on LiteRT."""

import numpy as np
import pytest

import opt_tool
from support.litert_runs import open_litert_runner
from support.round_trips import build_model


def draw_samples(model_text, **feeds):
    with open_litert_runner(build_model(model_text, 21)) as runner:
        return runner.run_in_original_order(feeds)["y"]


@pytest.mark.parametrize(
    ("node", "mean", "stddev"),
    [
        ("RandomNormalLike<seed = 0.0>(x)", 0, 1),
        ("RandomNormalLike<seed = 1.0, mean = 3.0, scale = 0.5>(x)", 3, 0.5),
        ("RandomNormal<seed = 2.0, shape = [50, 1, 200], mean = -1.0>()", -1, 1),
        ("RandomUniformLike<seed = 3.0, low = -3.0, high = 1.0>(x)", -1, 4 / 12**0.5),
        ("RandomUniform<seed = 4.0, shape = [50, 1, 200], dtype = 10>()", 0.5, 1 / 12**0.5),
        ("Bernoulli<seed = 5.0, dtype = 7>(x)", 0.2, 0.4),
        ("Dropout<seed = 6>(x, ratio, is_training)", 0.2, 0.2 / 3**0.5),
    ],
)
def test_samples_have_expected_moments(node, mean, stddev):
    model_text = f"""g (float[N,1,T] x) => (y) <float ratio = {{0.25}}, bool is_training = {{1}}>
        {{ y = {node} }}"""
    x = np.full((50, 1, 200), 0.2, np.float32)
    samples = draw_samples(model_text, x=x).astype(np.float64)
    assert samples.shape == x.shape
    np.testing.assert_allclose((samples.mean(), samples.std()), (mean, stddev), atol=0.03)
    np.testing.assert_array_equal(draw_samples(model_text, x=x), samples)


def test_unseeded_operators_are_independent():
    model_text = """g (float[64] x) => (y)
        { a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b) }"""
    assert draw_samples(model_text, x=np.zeros(64, np.float32)).std() > 0.5


def test_multinomial_reads_log_probabilities():
    probabilities = np.array([[0.1, 0.9], [0.7, 0.3]], np.float32)
    model_text = "g (float[N,2] x) => (y) { y = Multinomial<seed = 1.0, sample_size = 4000>(x) }"
    samples = draw_samples(model_text, x=np.log(probabilities) + 2)
    assert (samples.shape, samples.dtype) == ((2, 4000), np.int32)
    np.testing.assert_allclose(samples.mean(1), probabilities[:, 1], atol=0.03)


def draw_samples_in_loop(dim, node):
    model_text = f"""g (float[{dim}] x, int64 trip_count) => (y) {{
        y = Loop<body = b (int64 i, bool c) => (bool next_c, float[{dim}] row) {{
            next_c = Identity(c) row = {node} }}>(trip_count, "") }}"""
    return draw_samples(model_text, x=np.zeros(4, np.float32), trip_count=np.array(40))


@pytest.mark.parametrize("dim", ["4", "N"])
def test_each_iteration_draws_new_samples(dim):
    assert len(np.unique(draw_samples_in_loop(dim, "RandomNormalLike(x)"), axis=0)) == 40


def test_seed_in_loop_is_rejected():
    with pytest.raises(opt_tool.OptToolError, match="would repeat samples"):
        draw_samples_in_loop(4, "RandomNormalLike<seed = 1.0>(x)")
