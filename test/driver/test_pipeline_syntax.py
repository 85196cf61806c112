"""Option values are converted to their declared type, and tensor names are kept verbatim."""

from dataclasses import dataclass
from typing import Literal

import pytest
from xdsl.passes import ModulePass

from opt_tool import UsageError, pipeline_syntax


@dataclass(frozen=True)
class ExamplePass(ModulePass):
    name = "example"

    tensor_names: tuple[str, ...] = ()
    strict: bool = False
    max_count: int | None = None
    io: Literal["nhwc", "keep"] = "nhwc"

    def apply(self, ctx, op):
        pass


@pytest.fixture(autouse=True)
def resolve_all_names_to_example(monkeypatch):
    monkeypatch.setattr(pipeline_syntax, "_resolve_pass_class", lambda *_: ExamplePass)


@pytest.mark.parametrize(
    ("pipeline_text", "expected_passes"),
    [
        ("", []),
        ("example, example{}", [ExamplePass(), ExamplePass()]),
        ("example{tensor-names=007,true,1.50,1e3}", [ExamplePass(("007", "true", "1.50", "1e3"))]),
        ("example{tensor_names=/a/b:0,層,x=y.npy}", [ExamplePass(("/a/b:0", "層", "x=y.npy"))]),
        (r'example{tensor-names="a, {é}","q\"",""}', [ExamplePass(("a, {é}", 'q"', ""))]),
        ("example{ strict  max-count=3 io=keep }", [ExamplePass((), True, 3, "keep")]),
        ("example{strict=false}", [ExamplePass()]),
    ],
)
def test_parser_converts_option_values(pipeline_text, expected_passes):
    assert pipeline_syntax.parse_pipeline(pipeline_text) == expected_passes


@pytest.mark.parametrize(
    ("pipeline_text", "message"),
    [
        ("example{strict=yes}", "example: 'strict' must be true|false, got 'yes'"),
        ("example{io=nchw}", "example: 'io' must be nhwc|keep, got 'nchw'"),
        ("example{max-count=1,2}", "example: 'max-count' must be INTEGER, got '1,2'"),
        ("example{strict strict}", "example: option 'strict' is specified twice"),
        ("example{stric}", "example: unknown option 'stric'; did you mean 'strict'?"),
        ("example{io=keep,strict=true}", "example: separate options with spaces, not commas"),
    ],
)
def test_parser_rejects_invalid_options(pipeline_text, message):
    with pytest.raises(UsageError) as error:
        pipeline_syntax.parse_pipeline(pipeline_text)
    assert str(error.value) == message
