"""The manual's Python blocks run, and its links resolve."""

import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch import distributed

import pda_fast
from pda_fast.training.config import TrainingConfig
from pda_fast.training.pipeline import run_training
from tests.gloo import LOOPBACK

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


TUTORIALS = sorted(ROOT.glob("docs/tutorial-*.md"))  # test_tutorials.py runs these.
REFERENCE_PAGES = [page for page in PAGES[1:] if page not in TUTORIALS]


def list_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def build_predefined_variables():
    X = np.random.default_rng(0).random((30, 3))
    variables = {"dist": distributed, "pda_fast": pda_fast, "image": Image.new("RGB", (9, 9))}
    return variables | {"X": X, "y": np.arange(30) % 2, "X_target": X}


@pytest.mark.parametrize(
    "page", [page for page in REFERENCE_PAGES if list_code_blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path))
    code = "\n".join(list_code_blocks(page, "python"))
    if "dist." in code:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        request.addfinalizer(distributed.destroy_process_group)
    if 'load("run")' in code:
        for color in ("red", "blue"):
            Path("images", color).mkdir(parents=True)
            Image.new("RGB", (9, 9), color).save(f"images/{color}/a.png")
        config = TrainingConfig(backbone="test_resnet", pretrained=False, image_size=32, steps=1)
        run_training(Path("images"), Path("images"), Path("run"), config)
    variables = build_predefined_variables()
    predefined = set(variables)
    exec(code, variables)
    assert set(variables) - predefined - {"__builtins__"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked_path = page.parent / link if link else page
        assert linked_path.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked_path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], (
                link
            )


def test_reference_is_current_and_documents_every_parameter():
    writer = runpy.run_path(str(ROOT / "docs/write_reference.py"))
    assert writer["PAGE"].read_text("utf-8") == writer["render_page"](), "run `make docs`"
    for name in pda_fast.__all__:
        public = getattr(pda_fast, name)
        assert public in writer["PUBLIC_OBJECTS"]
        assert [
            parameter for parameter in inspect.signature(public).parameters if parameter not in public.__doc__
        ] == []
