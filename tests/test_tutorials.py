"""The tutorials and the README's loop run as pasted, and print what they show."""

import re
import runpy
import shlex
import sys

import pytest
import timm

from tests.test_docs import PAGES, TUTORIALS

DECIMAL = re.compile(r"\d+\.\d+(?=%)")
# Training amplifies rounding, which differs between processors.
MAX_PERCENTAGE_ERROR = 8


def run_command(line, monkeypatch):
    arguments = shlex.split(line)
    if "--backbone" in arguments:
        try:
            timm.create_model(arguments[arguments.index("--backbone") + 1], pretrained=True)
        except OSError as error:
            pytest.skip(f"all else passed, but the last step needs a download: {error}")
    monkeypatch.setattr(sys, "argv", arguments)
    with pytest.raises(SystemExit, match="0"):
        runpy.run_module("pda_fast", run_name="__main__")


def assert_output_contains(printed, documented):
    """`documented` may omit lines of `printed`, and truncate a line with "..."."""
    lines = iter(printed.splitlines())
    assert documented
    for expected in documented.splitlines():
        pattern = r"([\d.]+)".join(map(re.escape, DECIMAL.split(expected))).replace(r"\.\.\.", ".*")
        match = next(filter(None, (re.fullmatch(pattern, line) for line in lines)), None)
        assert match, f"{expected!r} is not in:\n{printed}"
        figures = list(map(float, DECIMAL.findall(expected)))
        assert list(map(float, match.groups())) == pytest.approx(figures, abs=MAX_PERCENTAGE_ERROR)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [PAGES[0], *TUTORIALS], ids=lambda page: page.name)
def test_documented_output_matches_actual_output(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "cache"))
    variables = {}
    for language, text in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            exec(text, variables)
        elif language == "text":
            assert_output_contains("".join(capsys.readouterr()), text)
        elif page in TUTORIALS:
            run_command(text, monkeypatch)
