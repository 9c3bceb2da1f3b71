"""Any list or table is either read or rejected with an `InputError`."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pda_fast.data.readers.dispatch import read_dataset
from pda_fast.exceptions import InputError

TOKENS = [
    *',,,;;\t|\n\n\n\r" \0\\/#é\ufeff',
    "label",
    "path",
    "id",
    "x",
    "a.jpg",
    "1",
    "2.5",
    "1,234",
    "nan",
    "NA",
    "null",
    "²",
    "-",
    "1:2",
    "[1,2]",
    '{"x":1,"label":',
    "}",
]
CONTENTS = (
    st.lists(st.sampled_from(TOKENS), max_size=30).map(lambda tokens: "".join(tokens).encode()) | st.binary()
)


@pytest.mark.parametrize("name", ["table.csv", "list.txt", "rows.jsonl"])
@settings(max_examples=300)
@given(content=CONTENTS)
def test_arbitrary_content_raises_only_input_error(tmp_path, name, content):
    (tmp_path / "a.jpg").touch()
    (tmp_path / name).write_bytes(content)
    with contextlib.suppress(InputError):
        dataset = read_dataset(tmp_path / name)
        inputs = dataset.inputs
        assert 0 < len(dataset.labels) == len(inputs.items) == len(inputs.files or inputs.features)
