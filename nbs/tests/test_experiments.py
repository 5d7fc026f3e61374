"""The experiments as users run them: through `hypfsl run`, plain papermill and `import`."""

import json
import shlex
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import hypfsl
from hypfsl.data import recipes
from hypfsl.tools.batch import notebook_of
from hypfsl.tools.book import PLAN
from hypfsl.tools.cli import main
from hypfsl.training.registry import HEADS

ROOT = Path(__file__).parents[2]
COLUMNS = {
    "dataset",
    "backbone",
    "dim",
    "head",
    "c",
    "transductive",
    "n_way",
    "n_shot",
    "episodes",
    "accuracy",
    "ci95",
    "command",
}
SHORT = {"steps": 2, "train_way": 5}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def class_folders(root, classes=15, images=16):
    rng = np.random.default_rng(0)
    for label in range(classes):
        (root / f"class {label}").mkdir(parents=True)
        for number in range(images):
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(root / f"class {label}/{number}.png")
    return root


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory, tiny):
    return hypfsl.run("pretrain", epochs=1, out=tmp_path_factory.mktemp("pretrained"), **tiny).folder


def test_compare_from_the_command_line(shell, tmp_path, tiny):
    broken = tmp_path / "jupyter/kernels/python3"  # a user's own kernel of the same name must not be used
    broken.mkdir(parents=True)
    (broken / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "other", "language": "python"}))
    done = shell(
        "hypfsl", "run", "compare", seeds=2, c=0.05, env={"JUPYTER_PATH": str(tmp_path / "jupyter")}, **SHORT, **tiny
    )
    (folder,) = (tmp_path / "outputs/runs").iterdir()
    table, episodes = pd.read_csv(folder / "compare.csv"), pd.read_csv(folder / "episodes.csv")
    assert {*table} >= COLUMNS and table["head"].tolist() == ["euclidean", "poincare", "sphere"] and table.c[1] == 0.05
    assert table.accuracy[2] == pytest.approx(episodes.filter(like="sphere").to_numpy().mean(), abs=1e-3)
    assert done.stdout.splitlines()[-1].startswith("On glyphs, 5-way 1-shot") and "at_rim" in done.stdout
    assert "and the 2 seeds" in done.stdout and "image/png" in (folder / "compare.ipynb").read_text()

    before = contents(folder)
    shell(*shlex.split(table.command[0]), out=folder)  # the row's own command finds the run finished
    refused = shell(*shlex.split(table.command[0]), out=folder, n_shot=2, ok=False)
    assert "n_shot was 1, now 2" in refused.stderr and "Traceback" not in refused.stderr
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("name", "parameters", "rows"),
    [
        ("train", {"head": "poincare(c=0.1)", "flip": "false", **SHORT}, 1),
        ("pretrain", {"epochs": 1, "turns": "true"}, 1),
        ("sphere_vs_ball", {"dims": "16,8", **SHORT}, 8),
        ("rim", {"gains": "1,0.1", **SHORT}, 2),
        ("temperature", {"scales": 4, "seeds": 1, **SHORT}, 5),
        ("curvature", {"epochs": 1, "transductive": "true", **SHORT}, 14),
        ("ablation", {"epochs": 1, "dim": 32, **SHORT}, 34),
        ("dimension", {"dataset": "glyphs", "dims": 4, "seeds": 1, **SHORT}, 3),
    ],
)
def test_plain_papermill(shell, tmp_path, tiny, name, parameters, rows):
    done = shell("papermill", notebook_of(name), "done.ipynb", out="run", **parameters, **tiny)
    table = pd.read_csv(tmp_path / f"run/{name}.csv")
    assert {*table} >= COLUMNS and len(table) == rows and (table.recipe == "quick").all()
    assert table.accuracy.mean() > 23  # chance is 20; one barely trained model on 20 episodes can come close to it
    assert json.loads((tmp_path / "run/report.json").read_text())["verdict"] in done.stdout
    assert table.transductive.any() == (name in ("curvature", "ablation")) == ("dirichlet_accuracy" in table)


def test_evaluate_uses_the_stored_preprocessing_and_changes_nothing(shell, tmp_path, pretrained):
    before = contents(pretrained)
    shell("hypfsl", "run", "evaluate", run=pretrained, out="again", device="cpu")
    assert (
        pd.read_csv(tmp_path / "again/evaluate.csv").accuracy[0] == pd.read_csv(pretrained / "pretrain.csv").accuracy[0]
    )
    assert contents(pretrained) == before


def test_a_finished_run_is_read_without_a_lock_and_a_damaged_one_is_named(tmp_path, tiny, pretrained, monkeypatch):
    run = shutil.copytree(pretrained, tmp_path / "run")
    monkeypatch.setattr("hypfsl.training.runs.FileLock", None)
    assert hypfsl.run("pretrain", epochs=1, out=run, **tiny).complete
    for name in ("report.json", "config.json"):
        (run / name).write_text("{}")
        with pytest.raises((ValueError, OSError), match=f"{name} is damaged"):
            hypfsl.run("pretrain", epochs=1, out=run, **tiny)


@pytest.mark.parametrize(
    ("name", "options", "labels"),
    [
        ("sphere_vs_ball", {"dims": 8, "curvatures": 1}, ["8 euclidean", "8 poincare(c=1.0)", "8 sphere"]),
        ("sphere_vs_ball", {"dims": 8, "curvatures": 1, "flat": False}, ["8 poincare(c=1.0)", "8 sphere"]),
        ("curvature", {"heads": "set_han"}, ["set_han"]),
    ],
)
def test_a_continued_study_trains_what_it_set_out_to(tmp_path, tiny, pretrained, monkeypatch, name, options, labels):
    """The values that it keeps from its record must not count as parameters that the user gave."""
    monkeypatch.setattr(recipes, "GLYPHS", replace(recipes.GLYPHS, quick=replace(recipes.GLYPHS.quick, dim=32)))
    options = options | tiny | {"steps": 2, "val_every": 1} | ({"backbone": pretrained} if name == "curvature" else {})
    assert not hypfsl.run(name, out=tmp_path, time_limit=1e-9, **options).complete
    assert hypfsl.run(name, out=tmp_path, **options).table.label.tolist() == labels


def test_speed(shell, tmp_path):
    shell(
        "hypfsl",
        "run",
        "speed",
        tasks="distance,evaluation,loading,training,features",
        scales=0.01,
        out="run",
        device="cpu",
    )
    table = pd.read_csv(tmp_path / "run/speed.csv")
    assert {*table} >= {"task", "device", "baseline", "ours_ms", "baseline_ms", "ours_mb"}
    assert (table.precision == "equal").sum() == 17


def test_a_misspelt_parameter_stops_plain_papermill(shell, tmp_path):
    done = shell("papermill", notebook_of("compare"), "done.ipynb", n_shots=5, ok=False)
    assert "did you mean 'n_shot'" in done.stderr and not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("compare", {"episodes": "lots"}, "episodes='lots'.*valid integer"),
        ("compare", {"dataset": "omniglott"}, "did you mean 'omniglot'"),
        ("compare", {"dataset": "miniimagenet", "data_root": "nowhere"}, "nowhere"),
        ("compare", {"heads": "sphere,hyperbolic"}, "unknown head 'hyperbolic'.*poincare"),
        ("compare", {"backbone": "vgg"}, "unknown backbone 'vgg'.*conv4"),
        ("compare", {"n_way": 500}, "too few classes"),
        ("compare", {"train_way": 5000}, "too few classes: the train split"),
        ("compare", {"n_shot": 30}, "has 40 images but n_shot \\+ n_query = 45"),
        ("compare", {"recipe": "fast"}, "'quick' or 'paper'"),
        ("pretrain", {"sizes": "8,28"}, "too small for conv4; choose sides of 16 or more"),
        ("compare", {"seeds": 10**9}, "less than or equal to 1000"),
        ("compare", {"c": 0}, "c must be positive"),
        ("compare", {"c": -1}, "c must be positive"),
        ("compare", {"transductive": True}, "would ignore it"),
        ("compare", {"device": "cuda:99"}, "not available"),
        ("train", {"head": "ccg_han(m=5)"}, "only 4 points"),
        ("train", {"head": "ccg_han(n_shot=5)"}, "weights for n_shot=5"),
        ("pretrain", {"n_query": 40}, "has 40 images"),
        ("curvature", {"n_way": 3}, "only 2 points"),
        ("evaluate", {}, "needs a trained model"),
        ("evaluate", {"run": "nowhere"}, "there is no model at"),
    ],
)
def test_bad_input_stops_before_any_training(tmp_path, monkeypatch, name, parameters, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        hypfsl.run(name, **parameters, out="run")
    assert not contents(tmp_path)


def test_a_diverging_run_keeps_its_last_good_model(tmp_path, tiny):
    with pytest.raises(FloatingPointError, match="not finite"):
        hypfsl.run("train", head="euclidean", recipe="paper", lr=1e30, steps=6, train_way=5, out=tmp_path, **tiny)
    assert all(weight.isfinite().all() for weight in hypfsl.load_model(tmp_path).parameters())
    tested = hypfsl.run("evaluate", run=tmp_path, out=tmp_path / "tested")
    assert "no evidence: its training has not ended" in tested.verdict
    with pytest.raises(ValueError, match="has not ended"):
        hypfsl.run("compare", backbone=tmp_path, out=tmp_path / "on it")
    with pytest.raises(ValueError, match="has not ended"):
        hypfsl.FewShotClassifier(tmp_path).fit(class_folders(tmp_path / "photos", 2, 1))


def test_a_model_that_did_not_train_is_no_evidence(tmp_path, tiny, monkeypatch):
    class Collapsed(hypfsl.Head):
        def score(self, support, member, query):
            return 0 * query[..., : member.shape[-2]]

    monkeypatch.setitem(HEADS, "collapsed", Collapsed)
    report = hypfsl.run("compare", heads="sphere,collapsed", steps=10, seeds=1, out=tmp_path, **tiny)
    assert report.table.outcome[1] == "no evidence" and "collapsed is no evidence" in report.verdict
    assert "better than c" not in report.verdict.replace("better than chance", "")


def test_heads_without_weights_have_no_seeds(tmp_path, tiny, pretrained):
    report = hypfsl.run("compare", backbone=pretrained, heads="sphere,euclidean", out=tmp_path / "a", **tiny)
    assert report.table.seeds.tolist() == [1, 1] and "Nothing was trained" in report.verdict
    assert "nothing was trained" in hypfsl.run("train", backbone=pretrained, out=tmp_path / "b", **tiny).verdict


def test_no_door_leads_to_the_training_classes(tmp_path, tiny):
    data = class_folders(tmp_path / "birds")
    run = hypfsl.run("train", dataset=data, split_seed=1, steps=1, out=tmp_path / "run", **tiny).folder
    for split, part in hypfsl.load_dataset(
        data, split_seed=1
    ).splits.items():  # other names, and train and test swapped
        for name in part.classes:
            shutil.copytree(
                data / name, tmp_path / "copy" / {"train": "test", "test": "train"}.get(split, split) / f"x{name}"
            )
    for name, key in {"compare": "backbone", "evaluate": "run", "calibration": "model"}.items():
        with pytest.raises(ValueError, match="trained on 5 classes that are now held out"):
            hypfsl.run(name, dataset=tmp_path / "copy", out=tmp_path / name, **{key: run})
    # On its own data, calibration takes the run's own split.
    assert hypfsl.run("calibration", dataset=data, model=run, episodes=2, out=tmp_path / "own").complete


def test_copies_of_an_image_never_meet_in_an_episode(tmp_path, tiny):
    data = class_folders(tmp_path / "noise", images=4)
    for file in list(data.rglob("*.png")):
        for number in range(3):
            shutil.copy(file, file.with_stem(f"{file.stem} - Copy {number}"))
    options = tiny | {"dataset": data, "steps": 0, "episodes": 500}
    with pytest.raises(ValueError, match=r"has 4 images \(not counting copies\)"):
        hypfsl.run("train", out=tmp_path / "a", **options)
    # Noise cannot be learned, so anything well above chance would be copies that found each other.
    assert hypfsl.run("train", n_shot=2, n_query=2, out=tmp_path / "b", **options).table.accuracy[0] < 32


def test_own_folder_and_changed_data(tmp_path, tiny):
    data = class_folders(tmp_path / "=birds $x^$")
    run = hypfsl.run("compare", dataset=data, heads="sphere", steps=1, out=tmp_path / "run", **tiny)
    assert run.table.dataset[0] == "'=birds $x^$"
    shutil.move(class_folders(tmp_path / "more", 1, 17) / "class 0", data / "a new class")
    with pytest.raises(FileExistsError, match="data was"):
        hypfsl.run("compare", dataset=data, heads="sphere", steps=1, out=tmp_path / "run", **tiny)
    with pytest.raises(ValueError, match="are not those that"):
        hypfsl.run("evaluate", run=tmp_path / "run/sphere-seed0", out=tmp_path / "a")
    with pytest.raises(ValueError, match="classes that are now held out"):
        hypfsl.run("compare", backbone=tmp_path / "run/sphere-seed0", dataset=data, split_seed=1, out=tmp_path / "c")


def test_a_frozen_backbone_stays_as_it_is_and_an_unfrozen_one_moves(tmp_path, tiny, pretrained):
    first = hypfsl.load_model(pretrained).backbone.blocks[0][0].weight
    for frozen in (True, False):
        options = {
            "backbone": pretrained,
            "head": "ccg_han",
            "frozen": frozen,
            "lr": 1e-3,
            "steps": 30,
            "val_every": 10,
        }
        folder = hypfsl.run(
            "train", **options, train_way=5, out=tmp_path / str(frozen), **tiny | {"val_episodes": 300}
        ).folder
        assert json.loads((folder / "training.json").read_text())["best_step"] > 0
        assert hypfsl.load_model(folder).backbone.blocks[0][0].weight.equal(first) == frozen


def test_a_timm_model_is_compared_frozen_with_c_chosen_on_validation(tmp_path):
    import timm

    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path / "model", safe_serialization=True)
    options = {
        "dataset": class_folders(tmp_path / "data"),
        "backbone": tmp_path / "model",
        "episodes": 20,
        "val_episodes": 20,
    }
    table = hypfsl.run("compare", **options, out=tmp_path / "run").table
    assert table.backbone.tolist() == ["model"] * 3 and f"c={table.c[1]}," in table.options[1]
    assert table.c[1] != 0.01


def test_help_imports_nothing_heavy():
    code = "import sys, hypfsl.tools.cli as c; c.main(['run']); "
    code += "assert not {'torch', 'pandas', 'pydantic'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_wheel_holds_all_that_an_experiment_needs(tmp_path, shell, tiny):
    source = tmp_path / "source"
    for part in ("hypfsl", "nbs/experiments", "nbs/2_data/splits"):
        shutil.copytree(ROOT / part, source / part, ignore=shutil.ignore_patterns("__pycache__", "outputs"))
    for name in ("setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    shell("python", "-m", "build", "--no-isolation", source)  # by way of the source archive
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    installed = {"PYTHONPATH": str(tmp_path / "site")}
    code = "import hypfsl.tools.batch as b, hypfsl.splits as s; print(b.notebook_of('compare'), s.__file__)"
    assert shell("python", "-c", code, env=installed).stdout.count(str(tmp_path / "site")) == 2
    assert "On glyphs" in shell("hypfsl", "run", "compare", env=installed, seeds=1, **SHORT, **tiny).stdout


def test_reproduce_runs_resumes_and_publishes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    entry = {"heads": "sphere", "seeds": 1, "steps": 4, "val_every": 2, "image_size": 16, "episodes": 20}
    monkeypatch.setitem(PLAN, "glyphs-compare", ("compare", entry | {"val_episodes": 50}))
    run, results = tmp_path / "outputs/runs/glyphs-compare", tmp_path / "outputs/results"
    assert main(["reproduce", "glyphs-c*", "-p", "steps", "5"]) == 1 and not run.exists()
    assert not hypfsl.run("compare", **PLAN["glyphs-compare"][1], out=run, time_limit=1e-9).complete
    assert main(["reproduce", "glyphs-c*", "-p", "device", "cpu"]) == 0 and not results.exists()
    assert main(["reproduce", "glyphs-c*", "--list"]) == 0 and "(finished)" in capsys.readouterr().out

    assert main(["reproduce", "--publish"]) == 1  # this is no clone
    (tmp_path / "nbs/manual").mkdir(parents=True)
    assert main(["reproduce", "--publish", "--note", "a trial"]) == 0
    ran, published = pd.read_csv(run / "compare.csv"), pd.read_csv(results / "compare.csv")
    assert published.accuracy.equals(ran.accuracy) and published.note[0] == "a trial"
    page = (tmp_path / "nbs/manual/results.md").read_text()
    assert (
        f"{ran.accuracy[0]:.2f} ± {ran.ci95[0]:.2f}" in page
        and "a trial" in page
        and "-p steps 4" in published.command[0]
    )
