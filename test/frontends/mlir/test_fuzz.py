"""Fuzzing: mutated text either raises InputError or round-trips."""

import os
import random
import re
from functools import cache
from pathlib import Path

import opt_tool
from opt_tool.frontends.mlir.line_cache import LineCachingParser
from opt_tool.frontends.mlir.parser import ExactParser
from opt_tool.pipeline_syntax import parse_pipeline

ITERATION_COUNT = int(os.environ.get("FUZZ_ROUNDS", "1500"))
TOKEN_PATTERN = re.compile(r'"[^"\n]*"|[%#@!^]?[\w.]+|\s+|.')
EDGE_CASE_TOKENS = [
    *'"\\<>()[]{},:=-#%@!^?*\n\0é',
    *("9" * 30, "-1", "0", "0x", "0xFFFFFFFFF", "1e999", "1.0e999", "true", "unit", "[]", "{}"),
    *("none", "i0", "i7", "index", "f80", "tensor<*xf32>", "tensor<f32>", "() -> ()", "dense<>"),
    *('"\\FF"', "loc(unknown)", "^bb1:", "[^bb1]", "%x#1", ":2", "#loc0", "@f", "//", "{-#"),
    *("array<i64: 1>", "affine_map<(a) -> (a)>", "!onnx.Seq", "#onnx.weights", "func.return"),
]


@cache
def load_seed_corpus():
    """Return the texts of the lit syntax tests, plus the generic form of each valid text."""
    test_directory = Path(__file__).parents[2]
    mlir_paths = sorted(
        [*test_directory.glob("*/mlir/*.mlir"), *test_directory.glob("dialects/**/*.mlir")]
    )
    chunks = [chunk for path in mlir_paths for chunk in path.read_text("utf-8").split("// -----")]
    texts = [re.sub(r"(?m)^\s*//.*\n", "", chunk) for chunk in chunks]
    valid_texts = [text for text in texts if isinstance(try_round_trip(text), str)]
    return [
        *texts,
        *valid_texts,
        *(opt_tool.to_text(opt_tool.parse(valid_text), generic=True) for valid_text in valid_texts),
    ]


def make_mutant(rng):
    tokens = TOKEN_PATTERN.findall(rng.choice(load_seed_corpus())) or [""]
    for _ in range(rng.choice((1, 1, 2))):
        token_index = rng.randrange(len(tokens))
        replacement = rng.choice(rng.choice((EDGE_CASE_TOKENS, tokens)))
        tokens[token_index] = rng.choice(
            ("", replacement, replacement, replacement + tokens[token_index])
        )
    return "".join(tokens)


def try_round_trip(text):
    """Return `text` parsed and printed, or the InputError that parsing raises."""
    try:
        return opt_tool.to_text(opt_tool.parse(text))
    except opt_tool.InputError as error:
        return error


def test_mutated_text_is_rejected_or_round_trips():
    accepted_count = 0
    for seed in range(ITERATION_COUNT):
        mutant_text = make_mutant(random.Random(seed))
        printed_text = try_round_trip(mutant_text)
        if isinstance(printed_text, str):
            accepted_count += 1
            assert try_round_trip(printed_text) == printed_text, mutant_text
            assert (
                try_round_trip(opt_tool.to_text(opt_tool.parse(mutant_text), generic=True))
                == printed_text
            ), mutant_text
    assert 0.035 * ITERATION_COUNT < accepted_count < ITERATION_COUNT / 2


def test_line_cache_matches_uncached_parser(monkeypatch):
    texts = [
        *load_seed_corpus(),
        *(make_mutant(random.Random(-seed)) for seed in range(ITERATION_COUNT // 3)),
    ]
    cached_results = [str(try_round_trip(text)) for text in texts]
    monkeypatch.setattr(LineCachingParser, "_parse_block_body", ExactParser._parse_block_body)
    assert [str(try_round_trip(text)) for text in texts] == cached_results


def test_random_pipeline_is_rejected_or_parsed():
    rng, parsed_count = random.Random(0), 0
    tokens = ["infer-shapes", "layout-nhwc", "{", "}", ",", "=", " ", '"', "\\", "io", "keep", "é"]
    for _ in range(ITERATION_COUNT):
        try:
            parsed_count += len(parse_pipeline("".join(rng.choices(tokens, k=5))))
        except opt_tool.UsageError as error:
            assert "\n" not in str(error)
    assert parsed_count
