"""A researcher's jobs: ready features, runs that grow, their own code, and tables."""

import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import hypfsl
from hypfsl.training.registry import HEADS

SHORT = {"episodes": 60, "val_episodes": 20, "device": "cpu"}


def save_features(file, seed=0, sizes=(20,) * 40, **more):
    rng, labels = np.random.default_rng(seed), np.arange(len(sizes)).repeat(sizes)
    features = rng.normal(size=(len(sizes), 12))[labels] + rng.normal(size=(len(labels), 12))
    np.savez(
        file, features=features, labels=[f"{seed} kind {n}" for n in labels], **{k: f(labels) for k, f in more.items()}
    )
    return file


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_features("mine.npz")


def test_compare_on_a_file_is_the_nearest_prototype_whatever_the_order_of_its_rows(mine):
    table = hypfsl.run("compare", dataset=mine, out="a", **SHORT).table
    test = hypfsl.load_dataset(mine).splits["test"]
    drawn = hypfsl.Sampler(test.labels).draw(60)
    nearest = torch.cdist(test.images[drawn.query], test.images[drawn.support]).argmin(-1)
    assert table.accuracy[0] == pytest.approx(100 * (nearest == drawn.targets).double().mean().item(), abs=1e-3)
    with np.load(mine) as file:
        torch.save(
            {"features": torch.tensor(file["features"]).flip(0), "labels": file["labels"][::-1].tolist()}, "b.pt"
        )
    assert hypfsl.run("compare", dataset="b.pt", out="b", **SHORT).table.accuracy.equals(table.accuracy)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train", {"head": "ccg_han", "steps": 2, "dim": 4}),
        ("temperature", {"scales": 4, "seeds": 1, "steps": 2}),
        ("curvature", {"heads": "ccg_han(geometry=lorentz),set_han(geometry=lorentz)", "steps": 2, "n_shot": 2}),
    ],
)
def test_other_experiments_take_a_file_and_their_models_open_again(mine, name, options):
    report = hypfsl.run(name, dataset=mine, out="run", **SHORT, **options)
    assert (report.table.accuracy > 30).all() and (report.table.backbone == "features").all()
    assert all(figure.with_suffix(".pdf").read_bytes().startswith(b"%PDF") for figure in report.figures)
    if name == "train":
        assert hypfsl.run("evaluate", run="run", out="again").table.accuracy.equals(report.table.accuracy)
        assert hypfsl.load_model("run").head.vectors(torch.ones(12)).shape == (4,)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pretrain", {}, "no backbone to train"),
        ("sphere_vs_ball", {}, "use compare"),
        ("compare", {"backbone": "resnet12"}, "12 ready features, which resnet12 does not take"),
        ("compare", {"dim": 13}, "can only reduce"),
        ("compare", {"siblings": True}, "have none"),
        ("dimension", {"dims": "2,11"}, "10 at most"),
    ],
)
def test_what_a_file_cannot_do_is_refused(mine, name, options, message):
    with pytest.raises(ValueError, match=message):
        hypfsl.run(name, dataset=mine, out="run", **options)


def test_a_files_own_splits_and_parents(mine):
    split, parents = lambda n: np.array(["train", "Validation", "test"])[n // 15], lambda n: n // 5
    data = hypfsl.load_dataset(save_features("own.npz", split=split, parents=parents))
    assert data.splits["test"].classes == [f"0 kind {n}" for n in range(30, 40)] and data.parents["0 kind 39"] == "7"
    table = hypfsl.run("compare", dataset="own.npz", heads="sphere", out="a", **SHORT).table
    assert table.strayed_by_chance[0] == pytest.approx(100 * 5 / 9, abs=6)
    assert "within one parent" in hypfsl.run("compare", dataset="own.npz", siblings=True, out="b", **SHORT).text[0]
    with pytest.raises(ValueError, match="row 0 of `split` is 'dev'"):
        hypfsl.load_dataset(save_features("bad.npz", split=lambda n: ["dev"] * len(n)))


def test_a_long_tail_is_named_at_once_and_can_be_left_out(mine):
    save_features("tail.npz", sizes=(20,) * 25 + (3,) * 15)
    with pytest.raises(ValueError, match="min_images 16") as refusal:
        hypfsl.run("compare", dataset="tail.npz", out="run", **SHORT)
    assert all(f"'0 kind {n}'" in str(refusal.value) for n in range(25, 40))
    assert (
        "left out 15 class"
        in hypfsl.run("compare", dataset="tail.npz", min_images=16, out="run", **SHORT).table.note[0]
    )


def test_a_run_of_release_0_1_keeps_its_split(tmp_path, tiny):
    for n in range(15 * 16):
        (tmp_path / f"data/{n % 15}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(n).integers(0, 256, (16, 16), np.uint8)).save(
            tmp_path / f"data/{n % 15}/{n}.png"
        )
    options = tiny | {"dataset": tmp_path / "data"}
    old = hypfsl.run("train", split_rule="shuffle", steps=0, out=tmp_path / "old", **options)
    assert hypfsl.load_model(old.folder).blueprint.seen == ["0", "14", "7", "8", "9"]  # as at that release
    record = json.loads((old.folder / "config.json").read_text())
    del record["identity"]["split_rule"], record["parameters"]["split_rule"]
    (old.folder / "config.json").write_text(json.dumps(record))
    for name, given in {"evaluate": {"run": old.folder}, "train": options | {"backbone": old.folder}}.items():
        assert hypfsl.run(name, out=tmp_path / name, **given).table.accuracy.equals(old.table.accuracy)


def test_a_run_grows_and_loses_nothing(mine, tmp_path):
    options = SHORT | {"dataset": mine, "dim": 4, "steps": 4, "val_every": 2}
    small = hypfsl.run("compare", heads="sphere", seeds=1, out="run", **options)
    table, episodes = small.table, pd.read_csv("run/episodes.csv")
    trained = {file: file.stat().st_mtime_ns for file in tmp_path.glob("run/*/*")}
    options |= {"heads": "sphere,poincare", "seeds": 2}
    assert not hypfsl.run("compare", out="run", time_limit=1e-9, **options).complete and small.table.equals(table)
    grown, fresh = (hypfsl.run("compare", out=out, **options) for out in ("run", "fresh"))
    assert grown.table.accuracy.equals(fresh.table.accuracy) and grown.table.seeds.tolist() == [2, 2]
    assert pd.read_csv("run/episodes.csv")[episodes.columns].equals(episodes)
    assert trained and all(file.stat().st_mtime_ns == time for file, time in trained.items())
    for change in ({"seeds": 1}, {"heads": "poincare,euclidean"}, {"seeds": 3, "steps": 5}):
        with pytest.raises(FileExistsError, match="holds a different run"):
            hypfsl.run("compare", out="run", **options | change)

    again = hypfsl.run("evaluate", run="run", out="again")
    assert again.table.accuracy.equals(grown.table.accuracy) and again.verdict == grown.verdict
    other = hypfsl.run("evaluate", run="run", dataset=save_features("other.npz", seed=1), out="other")
    assert other.table[["dataset", "trained_on"]].to_numpy().tolist() == [["other", "mine"]] * 2


MODULE = """
import pathlib, torch, hypfsl
pathlib.Path("imported").touch()

class Manhattan(hypfsl.Geometry):
    def between(self, x, y):
        return torch.cdist(x.double(), y.double(), p=1)

class Nearest(hypfsl.Head):
    def __init__(self, dim: int, power: float = 1.0):
        super().__init__(dim)
        self.power = power
    def score(self, support, member, query):
        return -torch.cdist(query.double(), member @ support.double()) ** self.power

def pixels(channels, dim):
    net = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(256, 8))
    net.dim = 8
    return net
"""


def test_own_code_from_the_command_line_and_never_from_a_stored_run(shell, tmp_path, tiny):
    (tmp_path / "mine.py").write_text(MODULE)
    heads = "mine:Nearest(power=2),mine:Manhattan,set_han(geometry=mine:Manhattan)"
    shell("hypfsl", "run", "compare", heads=heads, backbone="mine:pixels", steps=2, seeds=1, out="run", **tiny)
    (tmp_path / "imported").unlink()
    refused = shell("hypfsl", "run", "evaluate", run="run", out="again", ok=False)
    assert "-p imports mine:" in refused.stderr and not (tmp_path / "imported").exists()
    shell("hypfsl", "run", "evaluate", run="run", out="again", imports="mine:Nearest,mine:Manhattan,mine:pixels")
    assert pd.read_csv(tmp_path / "again/evaluate.csv").accuracy.equals(
        pd.read_csv(tmp_path / "run/compare.csv").accuracy
    )


def test_the_learned_heads_score_alike_on_the_hyperboloid_and_in_the_ball():
    torch.manual_seed(0)
    episode = torch.randn(6, 8).double(), torch.arange(6) % 3, torch.randn(9, 8).double()
    for name, options in {"set_han": {}, "ccg_han": {"curvature": "fixed", "n_shot": 2, "m": 5}}.items():
        ball, sheet = (
            hypfsl.make_head(name, 8, geometry=g, c=0.05, transductive=True, **options) for g in ("poincare", "lorentz")
        )
        sheet.load_state_dict(ball.state_dict())
        for head in (ball, sheet):  # with two shots, a tie in their order is broken by the coordinates
            if name == "ccg_han":
                head.weigh_support.last.weight.data.zero_()
        torch.testing.assert_close(sheet(*episode), ball(*episode), rtol=1e-5, atol=1e-5)


def test_a_table_keeps_names_as_text(mine, shell, tmp_path, monkeypatch):
    monkeypatch.setitem(HEADS, "a_b & 5%", HEADS["sphere"])
    hypfsl.run("compare", dataset=mine, heads="a_b & 5%,euclidean", out="run", **SHORT)
    latex = shell("hypfsl", "table", "run", "--format", "latex").stdout
    assert r"a\_b \& 5\%" in latex
    if shutil.which("pdflatex"):
        (tmp_path / "t.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{latex}\end{{document}}")
        subprocess.run(["pdflatex", "-halt-on-error", "t.tex"], check=True, capture_output=True)


def test_a_map_of_few_classes_says_that_it_holds_for_them_alone(tmp_path):
    np.savez(
        tmp_path / "noise.npz", features=np.random.default_rng(0).normal(size=(500, 8)), labels=np.arange(500) % 25
    )
    small = {"dims": [2], "seeds": 1, "steps": 2, "episodes": 50, "val_episodes": 5, "split_rule": "shuffle"}
    assert "too few" in hypfsl.run("dimension", dataset=tmp_path / "noise.npz", out=tmp_path / "run", **small).verdict
