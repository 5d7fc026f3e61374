"""The classifier and `hypfsl predict`, as a user meets them."""

import json
import os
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

import hypfsl
from hypfsl import FewShotClassifier
from hypfsl.backbones.hub import model_folder
from hypfsl.photos.classifier import DEFAULT_MODEL
from hypfsl.photos.features import find_features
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
    assert len(classifier.leave_one_out_) == 15 and found.unfamiliar.isna().all()


def test_classifier_saved_in_format_2_still_opens():
    expected = pd.read_csv(FIXTURES / "classifier-v2-expected.csv", dtype={"label": str})
    queries = [FIXTURES / "classifier-v1-queries" / name for name in expected.file]
    found = FewShotClassifier.load(FIXTURES / "classifier-v2").predict(queries)
    assert found.label.tolist() == expected.label.tolist() and found.unfamiliar.tolist() == expected.unfamiliar.tolist()
    np.testing.assert_allclose(found.probability, expected.probability, atol=0.08)  # only some machines use bf16


def test_a_subject_at_the_edge_is_seen_and_a_classifier_of_format_1_keeps_its_crop():
    save_timm("tiny")
    FewShotClassifier("tiny").fit("known").save("saved")
    wide = [Image.new("RGB", (160, 90), "grey") for _ in range(2)]
    wide[1].paste(patch(COLOURS["007"], 0), (0, 30))
    assert not np.array_equal(*find_features(FewShotClassifier.load("saved")._encoder, wide)[0])
    record = Path("saved/classifier.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 1}))
    FewShotClassifier.load("saved").add(["new/0.png"], ["007"]).save("again")
    assert np.array_equal(*find_features(FewShotClassifier.load("again")._encoder, wide)[0])


def test_a_photo_of_something_else_is_marked_and_gets_no_confident_name(capsys):
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for n in range(8):
            patch(np.add(colour, rng.integers(0, 40, 3)), 0).save(f"known/{name}/more {n}.png")
    Image.fromarray(rng.integers(0, 2, (16, 16), np.uint8) * 255).save("new/other.png")
    predict_command("known", "new", "run", out="names.csv", sheet="sheet.png")
    table = pd.read_csv("names.csv", keep_default_na=False)
    assert table.unfamiliar.tolist() == [False] * 3 + [True] and table.probability[3] < 0.9
    assert "1 look like none of the classes" in capsys.readouterr().err
    for file in Path("known").glob("*/[!0]*"):
        file.unlink()
    predict_command("known", "new", "run")
    assert "cannot tell" in capsys.readouterr().err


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


def test_a_labelled_photo_keeps_its_label_but_is_scored_without_it():
    classifier = FewShotClassifier("run").fit("known").add(["new/0.png"], ["NA"])  # a red among the blues
    assert classifier.predict("new/0.png").iloc[0, 1:3].tolist() == ["NA", 1.0]
    assert classifier.score(["new/0.png"], ["NA"]) == 0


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
    [
        ({"format": 3}, "upgrade hypfsl"),
        ({"model": "0"}, "not the ones that were saved"),
        ({"labels": 1}, "damaged"),
        ({"checksum": "0"}, "not the ones"),
    ],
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


def test_command_writes_a_table_for_a_spreadsheet():
    for _ in range(2):  # the second run must not take the first one's sheet for a photo
        predict_command("known", "new", "run", out="names.csv", sheet="new/sheet.png", overwrite=True)
    assert Path("names.csv").read_bytes().startswith("\ufefffile,label,probability,runner_up".encode())
    assert pd.read_csv("names.csv", keep_default_na=False).label.tolist() == ["007", "'=Mésange", "NA"]
    report = hypfsl.run("predict", labelled="known", unlabelled="new", model="run", out="named")
    assert report.table.label.tolist()[::2] == ["007", "NA"]


def test_corrections_add_to_the_labels_and_last():
    Path("2025").mkdir()
    shutil.copytree("known/007", "2025/new")  # other photos under the same names
    predict_command("known", "new", "run", out="2025/names.csv", save="saved")
    table = pd.read_csv("2025/names.csv", keep_default_na=False, dtype=str)
    table.loc[0, "label"], table.loc[2, "checked"] = "robin", "x"
    table.to_csv("2025/corrected.csv", index=False)
    before, after = FewShotClassifier.load("saved"), FewShotClassifier.load("saved").add("2025/corrected.csv")
    assert after.counts_.sub(before.counts_, fill_value=0).to_dict() == {"007": 0, "=Mésange": 0, "NA": 1, "robin": 1}
    assert Path(read_labelled("2025/corrected.csv", corrections=True)[0][0]).samefile("new/0.png")

    predict_command("saved", "new", also=["2025/corrected.csv"], out="second.csv")
    predict_command("known", "new", "run", also=["second.csv"], out="third.csv")
    third = pd.read_csv("third.csv", keep_default_na=False)
    assert third.label.tolist() == ["robin", "'=Mésange", "NA"] and third.guess.tolist() == ["", "'=Mésange", ""]
    with pytest.raises(ValueError, match="must not pass for labels"):
        predict_command("third.csv", "new", "run")


def test_the_self_check_counts_copies_once_and_names_what_it_cannot_check(capsys):
    single = next(folder for folder in Path("known").iterdir() if len(list(folder.iterdir())) == 1)
    shutil.copy(single / "0.png", single / "0 - Copy.png")
    predict_command("known", "new", "run")
    printed = capsys.readouterr().err
    assert f"could not be checked: {single.name}." in printed and "%" not in printed
    shutil.rmtree(single)
    predict_command("known", "new", "run")
    assert "100.0%, as the mean over the classes" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["cp1252", "utf-16", "xlsx", "two forms"])
def test_tables_as_excel_saves_them(kind):
    labels = ["mésange", "mésange", "geai"]
    table = pd.DataFrame({"file": [f"new/{n}.png" for n in range(3)], "label": labels})
    if kind == "xlsx":
        table.to_excel("labels.xlsx", index=False)
    elif kind == "two forms":
        table.assign(label=["me\u0301sange", *labels[1:]]).to_csv("labels.csv", index=False)
    else:
        table.to_csv("labels.csv", index=False, encoding=kind, sep="\t" if kind == "utf-16" else ",")
    assert read_labelled(next(Path().glob("labels.*")))[1] == labels


def test_a_taxonomic_class_is_not_taken_for_the_label():
    Path("labels.csv").write_text(
        "file,Class,Scientific name\nnew/0.png,Aves,Pica pica\nnew/1.png,Mammalia,Sus scrofa\n"
    )
    with pytest.raises(ValueError, match=r"'Class', 'Scientific name'.*--label-column"):
        read_labelled("labels.csv")
    _, labels, notes = read_labelled("labels.csv", label_column="Scientific name")
    assert labels == ["Pica pica", "Sus scrofa"] and "'Scientific name'" in notes[0]


def test_odd_names_stay_distinct_and_a_folder_of_junk_is_an_error():
    Path("known/NA").rename(os.fsdecode(b"known/b\xe4r"))
    for number, name in enumerate([b"b\xe4r.png", b"b\xf6r.png", b"~0.png"]):
        Path(f"new/{number}.png").rename(Path("new", os.fsdecode(name)))
    predict_command("known", "new", "run", out="names.csv")
    assert pd.read_csv("names.csv").file.nunique() == 3
    shutil.copy("new/~0.png", "~0.png")
    assert FewShotClassifier("run").fit("known").predict("~0.png").label[0] == r"b\xe4r"
    Path("junk").mkdir()
    Path("junk/a.jpg").touch()
    with pytest.raises(ValueError, match="none of the 1 file"):
        predict_command("known", "junk", "run")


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
        ("file,Kind of bird\nnew/0.png,tit, great\n", "line 2 has more cells"),
        ('file,label,notes\nnew/0.png,a,\nnew/1.png,b,"big\nnew/2.png,c,\n', "line 3 opens a quote"),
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
    assert classifier.predict("new").label.tolist() == list(COLOURS) and classifier._encoder.resize.patch == 14
