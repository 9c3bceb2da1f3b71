import runpy
from pathlib import Path

import pytest

EXPECTED_OUTPUTS = {
    "estimator.py": "In a Pipeline: [0 1 2]",
    "mixed_precision.py": "apart: True",
    "replace_module_list.py": "are the same",
    "thousand_classes.py": "It gains over ten points: True",
}


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parent.parent / "examples").glob("*.py")), ids=lambda p: p.name
)
def test_example_prints_expected_output(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert EXPECTED_OUTPUTS[path.name] in capsys.readouterr().out
