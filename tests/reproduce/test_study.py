"""`reproduce`, on small copies of each benchmark's layout."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

from pda_fast.exceptions import InputError
from pda_fast.reproduce import runs
from pda_fast.reproduce.benchmarks import BENCHMARKS, OFFICE_TO_CALTECH
from pda_fast.reproduce.published import PUBLISHED, SAN_PAPER, SRL_PAPER
from pda_fast.reproduce.study import Study
from pda_fast.training.config import MethodChoice, TrainingConfig

OFFICE = [*OFFICE_TO_CALTECH, *(f"other_{index}" for index in range(21))]
NAMED_CLASSES = {int(name[:3]): name for name in OFFICE_TO_CALTECH.values()} | {257: "257.clutter"}
CALTECH = [NAMED_CLASSES.get(index, f"{index:03}.thing") for index in range(1, 258)]
TINY_CONFIG = TrainingConfig(
    backbone="test_vit", pretrained=False, image_size=32, steps=2, batch_size=4, workers=0
)


def write_images(root, classes):
    for index, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        Image.new("RGB", (4, 4), (index % 8 * 30, 0, 0)).save(root / name / "1.png")


@pytest.fixture(scope="module")
def benchmark_directory(tmp_path_factory):
    data_directory = tmp_path_factory.mktemp("data")
    for domain in ("amazon/images", "dslr", "webcam"):
        write_images(data_directory / domain, OFFICE)
    for domain in ("Art", "Clipart", "Product", "Real_World"):
        write_images(data_directory / domain, [f"Class_{index:02}" for index in range(65)])
    write_images(data_directory / "256_ObjectCategories", CALTECH)
    write_images(data_directory / "train", ImageNetInfo().label_names())
    write_images(data_directory / "val", ["n01440764", "n02769748", "n03085013"])
    (data_directory / "caltech_84_list.txt").write_text(
        "/elsewhere/003.backpack/003_0001.jpg 414\n/elsewhere/045.computer-keyboard/045_0001.jpg 508\n"
    )
    return data_directory


@pytest.fixture
def study(tmp_path):
    labels = np.arange(31).repeat(3)
    for seed, domain in enumerate(("amazon", "dslr", "webcam")):
        features = np.eye(31)[labels] + 0.2 * np.random.default_rng(seed).normal(size=(93, 31))
        np.savez(tmp_path / f"{domain}.npz", features=features, labels=labels, classes=OFFICE)
    methods = [MethodChoice("source_only"), MethodChoice("san", {"entropy_weight": 0.1})]
    return Study(
        "office31",
        tmp_path,
        tmp_path / "out",
        TrainingConfig(steps=5, device="cpu"),
        methods,
        ["D-A", "A→W"],
        2,
        False,
    )


def read_table(output_directory):
    with (output_directory / "results.csv").open(encoding="utf-8", newline="") as file:
        return {(row["method"], row["task"]): row for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("name", "directories"),
    [
        ("office31", "A-D10 A-W10 D-A10 D-W10 W-A10 W-D10"),
        ("office-home", "Ar-Cl25 Pr-Rw25"),
        ("caltech-office", "C-A10 C-D10 C-W10"),
        ("imagenet-caltech", "C-I2 I-C2"),
    ],
)
def test_each_benchmark_runs_on_its_layout(benchmark_directory, tmp_path, monkeypatch, name, directories):
    monkeypatch.setenv("PDA_FAST_CACHE", str(tmp_path / "cache"))
    tasks = ["Ar-Cl", "Pr-Rw"] if name == "office-home" else []
    Study(
        name,
        benchmark_directory,
        tmp_path,
        TINY_CONFIG,
        [MethodChoice("source_only")],
        tasks,
        1,
        figures=False,
    ).run()
    assert sorted(directory.name for directory in (tmp_path / "runs" / name).iterdir()) == directories.split()
    assert len(read_table(tmp_path)) == len(directories.split()) + 1


@pytest.mark.parametrize(
    ("name", "task", "item", "label"),
    [
        ("caltech-office", 0, "bike/1.png", "224.touring-bike"),
        ("imagenet-caltech", 0, "003.backpack/1.png", "n02769748"),
        ("imagenet-caltech", 1, "n03085013/1.png", "045.computer-keyboard"),
        ("office-home", 11, "Class_24/1.png", "Class_24"),
    ],
)
def test_target_classes_are_mapped_to_source_names(benchmark_directory, name, task, item, label):
    _, target, standard_classes = BENCHMARKS[name].load(BENCHMARKS[name].transfers[task], benchmark_directory)
    assert target.labels[target.inputs.items.index(item)] == label
    assert label in standard_classes


@pytest.mark.parametrize(("text", "message"), [("", "missing or empty"), ("a/b.jpg 1000", "must hold lines")])
def test_invalid_caltech_84_list_is_rejected(tmp_path, text, message):
    (tmp_path / "caltech_84_list.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        BENCHMARKS["imagenet-caltech"].transfers[0].split(tmp_path, [])


@pytest.mark.parametrize("name", BENCHMARKS)
def test_missing_data_error_describes_layout(tmp_path, name):
    with pytest.raises(InputError, match="needs this layout") as raised:
        Study(name, tmp_path, tmp_path / "out", TINY_CONFIG).run()
    assert BENCHMARKS[name].layout in str(raised.value)


@pytest.mark.parametrize(
    ("name", "paper", "printed_mean"),
    [
        ("office31", SRL_PAPER, 94.96),
        ("office31", SAN_PAPER, 87.27),
        ("office-home", SRL_PAPER, 65.30),
        ("caltech-office", SAN_PAPER, 85.83),
        ("imagenet-caltech", SAN_PAPER, 62.03),
    ],
)
def test_published_accuracies_average_to_printed_means(name, paper, printed_mean):
    assert np.mean(PUBLISHED[name][paper]["san"]) == pytest.approx(printed_mean, abs=0.01)
    assert {len(row) for row in PUBLISHED[name][paper].values()} == {len(BENCHMARKS[name].transfers)}


def test_tables_and_figures_are_written(study):
    replace(study, figures=True).run()
    table = read_table(study.output_directory)
    assert (table["source_only", "D-A"][SRL_PAPER], table["source_only", "A-W"][SAN_PAPER]) == (
        "83.92",
        "58.51",
    )
    assert table["san entropy_weight=0.1", "Mean"][SRL_PAPER] == ""
    assert "at the last step: mean ± standard deviation over 2 seeds" in (
        study.output_directory / "results.md"
    ).read_text("utf-8")
    for name in ("accuracy_by_target_classes", "error_over_training", "tsne"):
        with Image.open(study.output_directory / f"{name}.png") as figure:
            assert len(figure.convert("RGB").getcolors(2**24)) > 100
    replace(study, tasks=["A-W"]).run()
    assert list(study.output_directory.glob("*.png")) == []  # Figures of the previous table are outdated.


def test_interrupted_study_runs_only_missing_cells(study, monkeypatch):
    study.run()
    expected = read_table(study.output_directory)
    (study.output_directory / "runs/office31/A-W10/source_only.seed1.json").unlink()
    seeds, train_model = [], runs.train_model
    monkeypatch.setattr(
        runs, "train_model", lambda task, settings: seeds.append(settings.seed) or train_model(task, settings)
    )
    study.run()
    assert seeds == [1]
    assert read_table(study.output_directory) == expected


def test_records_with_other_options_or_data_are_rejected(study):
    study.run()
    with pytest.raises(InputError, match="other data, options or code"):
        replace(study, settings=TrainingConfig(steps=6)).run()
    (study.data_directory / "dslr.npz").write_bytes((study.data_directory / "webcam.npz").read_bytes())
    with pytest.raises(InputError, match="other data, options or code"):
        study.run()


def test_records_of_edited_method_are_rejected(study, monkeypatch):
    code = study.data_directory / "edited_method.py"
    code.write_text("from pda_fast.methods.san import SAN\nclass Mine(SAN): pass\n")
    monkeypatch.syspath_prepend(study.data_directory)
    study = replace(study, methods=[MethodChoice("edited_method:Mine")])
    study.run()
    code.write_text(code.read_text().replace("san import", "dan import DAN as"))
    with pytest.raises(InputError, match="other data, options or code"):
        study.run()


def test_records_of_edited_package_are_rejected(study, monkeypatch):
    shutil.copytree(runs.PACKAGE_DIRECTORY / "refinement", study.data_directory / "package/refinement")
    monkeypatch.setattr(runs, "PACKAGE_DIRECTORY", study.data_directory / "package")
    study.run()
    (runs.PACKAGE_DIRECTORY / "refinement/__init__.py").write_text("ROUNDS = 1")
    with pytest.raises(InputError, match="other data, options or code"):
        study.run()


def test_both_san_variants_list_published_accuracy(study):
    replace(study, methods=(), tasks=["A-W"], seeds=1, settings=TrainingConfig(steps=1)).run()
    table = read_table(study.output_directory)
    assert [table[name, "A-W"][SRL_PAPER] for name in ("san", "san balance_domains=False")] == ["93.90"] * 2


@pytest.mark.parametrize(("blocks", "has_jigsaw"), [(None, True), (1, False)])
def test_default_method_list_excludes_unsupported_methods(study, blocks, has_jigsaw):
    settings = TrainingConfig(finetune=True, finetune_blocks=blocks)
    *_, methods = replace(study, methods=(), settings=settings)._build_plan()
    assert (MethodChoice("sspda") in methods) == has_jigsaw


@pytest.mark.parametrize("name", ["RealWorld", "real_world.npz", "Real-World.mat", "real"])
def test_find_domain_accepts_common_spellings(tmp_path, name):
    (tmp_path / name).touch() if "." in name else (tmp_path / name).mkdir()
    (tmp_path / "Real_World.txt").touch()
    assert BENCHMARKS["office-home"].find_domain(tmp_path, "Real World") == tmp_path / name


def test_unrelated_results_table_is_not_overwritten(study):
    study.output_directory.mkdir()
    (study.output_directory / "results.md").write_text("mine")
    with pytest.raises(InputError, match="choose another `output_directory`"):
        study.run()
