"""The classifier and `hypfsl predict`, as a user meets them."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image

from hypfsl import FewShotClassifier
from hypfsl.backbones.hub import model_folder
from hypfsl.photos.classifier import DEFAULT_MODEL
from hypfsl.photos.inputs import read_labelled
from hypfsl.photos.predict import predict_command
from hypfsl.training.model import Blueprint, Model

FIXTURES = Path(__file__).parent / "fixtures"
COLOURS = {"007": (200, 0, 0), "=Mésange": (0, 200, 0), "NA": (0, 0, 200)}


def patch(colour, n):
    return Image.new("RGB", (24, 20), tuple(np.add(colour, 7 * n)))


def save_run(folder, **options):
    Path(folder).mkdir(exist_ok=True)
    Model(Blueprint(**{"backbone": "conv4", "resize": {"size": 16}} | options)).save(Path(folder))


def save_timm(folder):
    timm.models._hub.save_for_hf(timm.create_model("test_vit"), folder, safe_serialization=True)


@pytest.fixture(autouse=True)
def desk(tmp_path, monkeypatch):
    """A run, classes of 1, 2 and 3 plain colours in `known`, and one more of each colour in `new`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HYPFSL_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    save_run("run")
    Path("new").mkdir()
    for i, (name, colour) in enumerate(COLOURS.items()):
        Path("known", name).mkdir(parents=True)
        patch(colour, 4).save(f"new/{i}.png")
        for n in range(i + 1):
            patch(colour, n).save(f"known/{name}/{n}.png")


def test_classifier_saved_in_format_1_still_opens():
    classifier = FewShotClassifier.load(FIXTURES / "classifier-v1")
    found = classifier.predict(FIXTURES / "classifier-v1-queries")
    expected = pd.read_csv(FIXTURES / "classifier-v1-queries/expected.csv", dtype={"label": str})
    assert found.label.tolist() == expected.label.tolist()
    ratio = found.runner_up_probability / expected.runner_up_probability
    assert ratio.between(0.5, 2).all()  # they span seven orders of magnitude, and only some machines use bf16
    assert len(classifier.leave_one_out_) == 15


def test_every_kind_of_input_gives_the_same_probabilities():
    files, labels, _ = read_labelled("known")
    pd.DataFrame({"label": labels, "file": files}).to_csv("labels.csv", sep=";", index=False, encoding="utf-8-sig")
    pictures = [Image.open(file).copy() for file in files]
    tensor = torch.tensor(np.array(pictures)).permute(0, 3, 1, 2) / 255
    reference = FewShotClassifier("run").fit("known")
    assert reference.classes_.tolist() == reference.predict("new").label.tolist() == list(COLOURS)
    np.testing.assert_allclose(reference.predict_proba("new").sum(1), 1)
    for inputs in [("labels.csv",), (files, labels), (pictures, np.array(labels)), (tensor, pd.Series(labels))]:
        classifier = FewShotClassifier("run").fit(*inputs)
        np.testing.assert_allclose(classifier.predict_proba("new"), reference.predict_proba("new"), atol=0.01)
        assert classifier.score(*inputs) == 1


def test_numbers_as_labels_survive_saving():
    FewShotClassifier("run").fit("new", torch.tensor([10, 9, 2])).save("saved")
    classifier = FewShotClassifier.load("saved")
    assert classifier.classes_.tolist() == [2, 9, 10] and classifier.predict("new").label.tolist() == [10, 9, 2]
    assert classifier.leave_one_out_.empty and classifier.predict([]).empty


@pytest.mark.parametrize("head", ["euclidean", "poincare", "ccg_han", "sinkhorn"])
def test_runs_with_any_head(head):
    save_run("run", head=head)
    classifier = FewShotClassifier("run").fit("known")
    assert classifier.predict("new").label.tolist() == list(COLOURS)
    assert bool(classifier.notes_) == (head in ("ccg_han", "sinkhorn"))


def test_unreadable_image_gets_a_row_but_stops_fitting():
    classifier = FewShotClassifier("run").fit("known")
    Path("known/NA/bad.jpg").write_text("no image")
    table = classifier.predict(["known/NA/bad.jpg", "new/1.png", "gone.png"])
    assert table.label.notna().tolist() == [False, True, False] and table.error.astype(bool).tolist() == [1, 0, 1]
    assert np.isnan(classifier.predict_proba("known/NA/bad.jpg")).all()
    with pytest.raises(ValueError, match=r"labelled image known/NA/bad\.jpg"):
        classifier.fit("known")


def test_image_in_two_classes_is_reported_and_looks_misfiled():
    shutil.copy("known/007/0.png", "known/NA/copy.png")
    classifier = FewShotClassifier("run").fit("known")
    assert "007/0.png = NA/copy.png" in classifier.notes_[0]
    assert classifier.misfiled_.file.tolist()[:1] == ["known/NA/copy.png"]


def test_retrained_model_does_not_meet_old_features():
    old = FewShotClassifier("run").fit("known")
    save_run("run")
    assert not np.allclose(FewShotClassifier("run").fit("known")._features, old._features, atol=1e-3)
    with pytest.raises(ValueError, match="has changed since fit"):
        old.save("saved")
    assert not Path("saved").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "upgrade hypfsl"), ({"model": "0"}, "not the ones that were saved"), ({"labels": 1}, "damaged")],
)
def test_altered_saved_classifier_is_refused(change, message):
    FewShotClassifier("run").fit("known").save("saved")
    record = Path("saved/classifier.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        FewShotClassifier.load("saved")


def test_pretrained_model_is_saved_whole_and_a_repeat_needs_no_torch():
    save_timm("tiny")
    FewShotClassifier("tiny").fit("known").save("saved")
    shutil.rmtree("tiny")
    assert FewShotClassifier.load("saved").predict("new").label.tolist() == list(COLOURS)
    code = "import sys, hypfsl.tools.cli as c; sys.exit(c.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "predict", "known", "new", "--model", "saved/model"], check=True)


def test_run_on_a_pretrained_backbone_follows_that_backbone():
    save_timm("tiny")
    save_run("run", backbone="tiny", timm=True)
    FewShotClassifier("run").fit("known").save("saved")
    assert FewShotClassifier.load("saved").predict("new").label.tolist() == list(COLOURS)
    save_timm("tiny")
    with pytest.raises(ValueError, match="not the ones that were saved"):
        FewShotClassifier.load("saved")


def test_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setattr("hypfsl.backbones.hub.find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r'pip install "\.\[pretrained\]"'):
        FewShotClassifier().fit("known")


def test_command_writes_a_table_that_serves_as_labels(capsys):
    for _ in range(2):  # the second run must not take the first one's sheet for a photo
        predict_command("known", "new", "run", out="names.csv", sheet="new/sheet.png", overwrite=True)
    assert "Leave-one-out accuracy: 100.0% (5 of 5" in capsys.readouterr().err
    assert Path("names.csv").read_bytes().startswith("\ufefffile,label,probability,runner_up".encode())
    assert pd.read_csv("names.csv", keep_default_na=False).label.tolist() == ["007", "'=Mésange", "NA"]
    assert read_labelled("names.csv")[1] == list(COLOURS)


def test_terminal_table_holds_no_control_characters(capsys):
    Path("new/0.png").rename("new/\x1b[2J.png")
    predict_command("known", "new", "run")
    assert r"new/\x1b[2J.png  007" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labelled": "new"}, "at least 2 classes.*3 image.* outside the class folders"),
        ({"labelled": "nowhere"}, "no folder or CSV file"),
        ({"labelled": "run/model.safetensors"}, "CSV UTF-8"),
        ({"unlabelled": "run"}, "no images in run"),
        ({"model": "new"}, "no model at"),
        ({"model": "run/typo"}, "is no folder"),
        ({"device": "gpu"}, "not available"),
        ({"out": "names.xlsx"}, r"ends in \.csv"),
        ({"sheet": "nowhere/sheet.png"}, "no folder nowhere"),
        ({"labelled": "a.csv", "out": "a.csv", "overwrite": True}, "would be lost"),
    ],
)
def test_bad_commands_name_the_cause(change, message):
    with pytest.raises((ValueError, OSError), match=message):
        predict_command(**{"labelled": "known", "unlabelled": "new", "model": "run"} | change)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,label\nnew/0.png,tit, great\n", "line 2 has more cells"),
        ("file,label\nnew/0,a\nnew/1.png,b\n", "line 2: there is no file 'new/0'"),
        ("file\nnew/0.png\n", "no row with both"),
    ],
)
def test_bad_tables_name_the_line(text, message):
    Path("labels.csv").write_text(text)
    with pytest.raises((ValueError, OSError), match=message):
        read_labelled("labels.csv")


def test_pixels_are_not_piled_up(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    save_run("run", resize={"size": 128}, width=0.05)
    classifier = FewShotClassifier("run").fit("known")
    tracemalloc.start()
    table = classifier.predict(["new/0.png"] * 800)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert table.label.notna().all() and peak < 800 * 128 * 128 * 3 / 3


def test_default_model():
    try:
        model_folder(DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")
    classifier = FewShotClassifier().fit("known")
    assert classifier.predict("new").label.tolist() == list(COLOURS) and classifier._encoder.resize.size == 224
