"""The commands in examples/style_transfer/README.md produce the layers listed in that file."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np

import opt_tool
from support.commands import run_command
from support.round_trips import run_model

EXAMPLE_DIRECTORY = Path(__file__).parents[3] / "examples" / "style_transfer"


def get_layer_kinds(mlir_path):
    matches = re.findall(r"= barracuda\.(\w+)(?:.*( activation=\w+))?", Path(mlir_path).read_text())
    return [kind + activation for kind, activation in matches if kind != "constant"]


def test_readme_commands_produce_documented_layers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLE_DIRECTORY / "make_model.py"))
    readme_text = (EXAMPLE_DIRECTORY / "README.md").read_text().replace("\\\n", "")
    commands = [shlex.split(line) for line in re.findall(r"^opt-tool (.*)", readme_text, re.M)]
    layer_listings = re.findall(r"```text\n(.*?)```", readme_text, re.S)
    assert len(commands) == 2
    for command, layer_listing in zip(commands, layer_listings, strict=True):
        command_result = run_command(*command)
        assert command_result.status == 0, command_result.stderr
        assert get_layer_kinds(command[command.index("-o") + 1]) == layer_listing.splitlines()

    photo = np.random.default_rng(0).integers(0, 256, (1, 72, 128, 3), np.uint8)
    (expected_image,) = run_model(
        "style_transfer.onnx", {"photo": photo, "style": np.load("style.npy")}
    )
    stylized_image = opt_tool.run(opt_tool.load("frame.mlir"), {"frame": photo / 255})["stylized"]
    np.testing.assert_allclose(stylized_image * 255, expected_image + 0.5, atol=0.51)
