"""Runs the documentation's examples in order, with a separate working directory for each page.

- In a `console` block, a line that starts with `$ ` is a command, and the following lines must
  appear in its output in that order. Whitespace is ignored, and `...` matches any text. The
  command must succeed, unless the expected output contains `error:`.
- The `python` blocks of a page run in one namespace.
- A block after the line `<!-- file: NAME -->` is written to the file NAME.
- Other blocks, such as `sh` and `py`, are not run.

The working directory contains copies of examples/ and of the lit tests. The README of an example
runs in the copy of that example's directory.
"""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

PROJECT_DIRECTORY = Path(__file__).parents[1]
PAGE_PATHS = [
    page.relative_to(PROJECT_DIRECTORY).as_posix()
    for pattern in ("README.md", "docs/*.md", "examples/*/README.md")
    for page in sorted(PROJECT_DIRECTORY.glob(pattern))
]
CODE_BLOCK_PATTERN = re.compile(
    r"^(?:<!-- file: (\S+) -->\n+)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)
COMMAND_PATTERN = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def assert_command_output(command, expected_output):
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    process = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        env={**os.environ, "PATH": search_path},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert (process.returncode != 0) == ("error:" in expected_output), (
        f"$ {command}\n{process.stdout}"
    )
    remaining_output = "".join(process.stdout.split())
    for fragment in re.split(r"\n|\.\.\.", expected_output):
        if expected_text := "".join(fragment.split()):
            _, matched_text, remaining_output = remaining_output.partition(expected_text)
            assert matched_text, (
                f"$ {command}\noutput does not contain: {fragment}\n{process.stdout}"
            )


def run_page_examples(page_text):
    namespace = {}
    for file_name, language, block_body in CODE_BLOCK_PATTERN.findall(page_text):
        if file_name:
            Path(file_name).parent.mkdir(exist_ok=True)
            Path(file_name).write_text(block_body, encoding="utf-8")
        elif language == "python":
            exec(block_body, namespace)
        elif language == "console":
            assert block_body.startswith("$ "), (
                f"a console block must start with a command:\n{block_body}"
            )
            for command, expected_output in COMMAND_PATTERN.findall(block_body):
                assert_command_output(command, expected_output)


@pytest.mark.parametrize("page_path", PAGE_PATHS)
def test_page_examples_run(page_path, tmp_path, monkeypatch):
    for directory in ("examples", "test"):
        ignore_function = shutil.ignore_patterns("__pycache__", *["*.py"] * (directory == "test"))
        shutil.copytree(PROJECT_DIRECTORY / directory, tmp_path / directory, ignore=ignore_function)
    monkeypatch.chdir(
        tmp_path / Path(page_path).parent if page_path.startswith("examples") else tmp_path
    )
    run_page_examples((PROJECT_DIRECTORY / page_path).read_text(encoding="utf-8"))


@pytest.mark.parametrize("page_path", PAGE_PATHS)
def test_page_links_resolve(page_path):
    prose_text = re.sub(
        r"`[^`]*`",
        "",
        CODE_BLOCK_PATTERN.sub("", (PROJECT_DIRECTORY / page_path).read_text(encoding="utf-8")),
    )
    for link_path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose_text):
        target_path = (
            (PROJECT_DIRECTORY / page_path).parent / link_path
            if link_path
            else PROJECT_DIRECTORY / page_path
        )
        assert target_path.exists(), link_path
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", target_path.read_text(encoding="utf-8"), re.MULTILINE
            )
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize(
    "block",
    [
        "console\n$ false\n",
        "console\n$ false | cat\n",
        "console\n$ echo a b\nb\na\n",
        "console\n$ echo error: a\nerror: a\n",
        "python\nassert 1 == 2\n",
    ],
)
def test_incorrect_example_fails(block):
    with pytest.raises(AssertionError):
        run_page_examples(f"```{block}```\n")
