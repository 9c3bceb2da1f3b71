"""Rehearses `make gpu-report` on a CPU, so that its code cannot break unnoticed between GPU runs."""

import ast
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu_report, gpu_roofline, gpu_tables

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the report itself runs on a GPU")


@pytest.fixture
def in_process_report(monkeypatch):
    """Replaces the worker processes with threads, and the test commands with one that fails."""
    monkeypatch.setattr(gpu_report, "ProcessPoolExecutor", lambda count, _: ThreadPoolExecutor(count))
    monkeypatch.setattr(
        gpu_report, "get_check_commands", lambda: {"tests": ["sh", "-c", "echo 1 failed; exit 1"]}
    )


def test_rehearsal_times_every_case_and_fills_every_docs_table(in_process_report, tmp_path):
    report = json.loads(gpu_report.write_report(tmp_path, tmp_path).path.read_text("utf-8"))
    assert report["complete"]
    assert report["checks"] == {"tests": {"passed": False, "summary": ["1 failed"]}}
    exact, sampled, *_ = report["cases"]
    assert max(exact["errors"]["triton"], sampled["errors"]["triton"]) < 1e-5
    for row in (exact, sampled):
        row["peak_mib"] = dict.fromkeys(row["peak_mib"], 1)  # Not measured on a CPU.
    report["cases"].append(exact | {"rows": 512, "precision": "bfloat16"})
    manual = (gpu_report.ROOT / "docs/gpu.md").read_text("utf-8")
    sections = gpu_tables.format_sections(report)
    assert set(re.findall(r"<!-- (.*) -->", manual)) - {"end", "host"} <= set(sections)
    assert "| exact, rehearsal, 512 rows |" in sections["rooflines"]


def test_interrupted_report_keeps_partial_results(in_process_report, tmp_path, monkeypatch):
    def time_exact_case_only(case):
        if case.sampled:
            raise KeyboardInterrupt
        return {"group": case.group, "shape": "", "milliseconds": {}}

    monkeypatch.setattr(gpu_report, "warm_up", lambda case: {})
    monkeypatch.setattr(gpu_report, "time_case", time_exact_case_only)
    with pytest.raises(KeyboardInterrupt):
        gpu_report.write_report(tmp_path, tmp_path)
    (path,) = tmp_path.glob("*.json")
    report = json.loads(path.read_text("utf-8"))
    assert (report["complete"], list(report["checks"]), len(report["cases"])) == (False, ["tests"], 1)


def test_report_selects_every_test_that_requires_a_gpu():
    selected_files = gpu_report.find_gpu_test_files()
    assert "tests/training/test_on_a_gpu.py" in selected_files
    markers = {"requires_gpu", "rehearse_without_gpu"}
    for path in (gpu_report.ROOT / "tests").rglob("test_*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            decorators = [ast.unparse(decorator) for decorator in getattr(node, "decorator_list", ())]
            if markers.intersection(decorators):
                assert path.relative_to(gpu_report.ROOT).as_posix() in selected_files
                keywords = " ".join([path.name, node.name, *set(decorators) - markers])
                assert re.search("triton|cuda|gpu", keywords), f"Put 'gpu' in the name of {node.name}."


def test_every_triton_kernel_has_a_profile_phase():
    source = "".join(
        path.read_text("utf-8") for path in (gpu_report.ROOT / "pda_fast/ops/triton").glob("*.py")
    )
    kernels = re.findall(r"launch_kernel\(\s*(_\w+)", source)
    assert kernels
    assert [name for name in kernels if gpu_roofline.get_phase(name) == "torch"] == []
