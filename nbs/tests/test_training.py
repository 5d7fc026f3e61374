"""Runs that are killed, shared between processes, compiled or sent to a cluster."""

import json
import random
import shlex
import shutil
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import hypfsl
from hypfsl.core.devices import can_compile
from hypfsl.data.images import Resize
from hypfsl.data.sets import ImageData, Split
from hypfsl.studies.compare import CompareConfig
from hypfsl.tools.cli import main
from hypfsl.training import loop, sweeps
from hypfsl.training.bank import Bank, chosen_recipe
from hypfsl.training.episodic import validation
from hypfsl.training.model import Blueprint, Model, read_tensors, write_tensors
from hypfsl.training.parameters import PretrainConfig, TrainConfig
from hypfsl.training.plan import resolve

FIXTURES = Path(__file__).with_name("fixtures")


def assert_same_run(first, second, **tolerance):
    assert_close(load_file(first / "model.safetensors"), load_file(second / "model.safetensors"), **tolerance)
    logs = [pd.read_csv(folder / "log.csv") for folder in (first, second)]
    assert logs[0].step.equals(logs[1].step) and logs[0].val_accuracy.idxmax() > 0  # or we compared initial weights
    assert_close(*(log.loss[1:].to_numpy(copy=True) for log in logs), **tolerance)


def task_of(config, bank=None):
    bank = bank or Bank(config)
    return sweeps.make_task(resolve(config, bank), bank)


def steps_done(folder):
    return pd.read_csv(folder / "log.csv").step.max() if (folder / "log.csv").exists() else -1


def test_a_run_killed_ten_times_ends_as_if_left_alone(tmp_path, tiny, fresh_process):
    options = tiny | {"head": "ccg_han", "train_way": 5, "train_query": 2, "jitter": 0.2}
    options |= {"steps": 150, "val_every": 4, "sizes": "16,18", "rotate": True}

    def start(out):
        return fresh_process(f"import hypfsl; hypfsl.run('train', out={out!r}, **{options!r})")

    start("alone").join()
    moments, killed = random.Random(0), tmp_path / "killed"
    one_round = pd.read_csv(tmp_path / "alone/log.csv").seconds.median()
    for _ in range(10):
        before, process = steps_done(killed), start("killed")
        while steps_done(killed) == before:
            assert process.is_alive()
            time.sleep(0.005)
        time.sleep(moments.uniform(0, one_round))  # somewhere in a step, a validation or a write
        process.kill()
        process.join()
        assert not (killed / "training.json").exists()
    start("killed").join()
    assert_same_run(tmp_path / "alone", killed, rtol=0, atol=0)
    assert not list(killed.glob(".*.partial"))


@pytest.mark.parametrize("kind", ["pretrain", "frozen"])
def test_a_time_limit_or_a_full_disk_loses_nothing(tmp_path, tiny, monkeypatch, kind):
    options = tiny | {"epochs": 2, "batch_size": 128, "sizes": "16,18", "val_episodes": 200}
    if kind == "frozen":
        backbone = hypfsl.run("pretrain", out=tmp_path / "backbone", **tiny, epochs=1).folder
        options = tiny | {"backbone": backbone, "head": "set_han", "transductive": True, "steps": 30, "val_every": 10}

        def by_growth(model, *rest):  # thirty steps need not raise the accuracy, and the kept weights must be trained
            return validation(model, *rest) | {"val_accuracy": model.head.projection.up.weight.norm().item()}

        monkeypatch.setattr("hypfsl.training.episodic.validation", by_growth)
    name = "train" if kind == "frozen" else kind
    alone = hypfsl.run(name, out=tmp_path / "alone", **options).folder
    assert not hypfsl.run(name, out=tmp_path / "run", time_limit=1e-9, **options).complete

    def full(descriptor):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("os.fsync", full)
        hypfsl.run(name, out=tmp_path / "run", **options)
    assert hypfsl.run(name, out=tmp_path / "run", **options).complete
    assert_same_run(alone, tmp_path / "run", rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train", {"head": "poincare(learn_c=True)", "steps": 6, "train_way": 5, "val_every": 3, "sizes": "16,20"}),
        ("pretrain", {"epochs": 2, "batch_size": 3000, "recipe": "paper"}),
    ],
)
def test_two_processes_make_the_update_of_one(shell, tmp_path, tiny, name, options):
    options = options | tiny | {"precision": "float32"}
    launch = ["torchrun", "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    launch += ["--nproc-per-node", 2, "--no-python", Path(sys.executable).with_name("hypfsl"), "run", name]
    assert "Out of time" in shell(*launch, out="two", time_limit=1e-9, **options).stdout  # stops after three steps
    hypfsl.run(name, shards=2, out=tmp_path / "one", time_limit=1e-9, **options)
    one, two = (load_file(tmp_path / run / "checkpoint.safetensors") for run in ("one", "two"))
    # Running statistics differ by design: one process sees both shards, and the first of two sees one.
    weights = [key for key in one if key.startswith("now/") and key.endswith(("weight", "bias"))]
    assert len(weights) >= 12 and steps_done(tmp_path / "two") == 3
    assert_close({key: one[key] for key in weights}, {key: two[key] for key in weights}, rtol=1e-4, atol=1e-5)

    assert shell(*launch, out="two", **options).stdout.count("On glyphs") == 1
    hypfsl.run(name, shards=2, out=tmp_path / "one", **options)
    assert_close(
        *(pd.read_csv(tmp_path / run / "log.csv").loss[1:].tolist() for run in ("one", "two")), rtol=1e-4, atol=0
    )


def gradients(task, compiled):
    task.step.compiled = compiled
    loss = task.step(task.feed(0, 1)(0), 16)
    return loss, torch.autograd.grad(loss, [*task.step.parameters()])


@pytest.fixture
def fresh_compiler():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    return torch._dynamo.utils.counters


@pytest.mark.skipif(not can_compile(torch.device("cpu")), reason="no C++ compiler")
def test_the_compiled_step_agrees_with_the_eager_one(tiny, fresh_compiler):
    changes = {"crop": 0.5, "flip": True, "jitter": 0.4, "turns": True, "precision": "float32"}
    config = TrainConfig(head="poincare", n_shot=2, train_way=5, **changes, **tiny)
    task = task_of(config)
    assert_close(gradients(task, True), gradients(task, False), rtol=1e-3, atol=1e-4)
    assert not fresh_compiler["graph_break"] and fresh_compiler["stats"]["unique_graphs"] == 2


def test_every_step_traces_whole_and_a_sweep_reuses_its_backbone(tiny, fresh_compiler, monkeypatch):
    monkeypatch.setattr(
        loop, "_compiled", lambda f, _: torch.compile(f, backend="eager", fullgraph=True, dynamic=False)
    )
    heads = [
        "euclidean",
        "sphere",
        "poincare(learn_c=True, clip=3)",
        "ccg_han(n_shot=2, transductive=True)",
        "set_han(transductive=True)",
    ]
    bank = Bank(TrainConfig(**tiny))
    for seed, head in enumerate(heads):
        config = TrainConfig(head=head, seed=seed, n_shot=2, train_way=5, train_shot=2, train_query=15, **tiny)
        task = task_of(config, bank)
        if head.startswith("set_han"):  # its first episodes have another shot
            first = task.feed
            task.feed = lambda start, count, first=first: first(start + 1, count)
        gradients(task, True)
    assert fresh_compiler["stats"]["unique_graphs"] == 1 + len(heads)
    for recipe in ("quick", "paper"):
        gradients(task_of(PretrainConfig(recipe=recipe, **tiny), bank), True)
    gradients(task_of(TrainConfig(recipe="paper", backbone="resnet12", train_way=2, fit_scale=True, **tiny)), True)


@pytest.mark.parametrize("head", ["poincare(learn_c=True)", "ccg_han(n_shot=2, transductive=True)", "set_han", None])
def test_a_step_keeps_to_its_device_and_reads_no_value(tiny, monkeypatch, head):
    """Meta tensors stand in for a GPU's: they have no values to read, and do not mix with the CPU's."""
    changes = tiny | {"crop": 0.5, "jitter": 0.4, "turns": True, "n_shot": 2}
    config = TrainConfig(head=head, **changes) if head else PretrainConfig(**changes)
    bank = Bank(config)
    plan = resolve(config, bank)
    bank.device = torch.device("meta")
    monkeypatch.setattr(torch, "autocast", lambda *_: nullcontext())
    task = sweeps.make_task(plan, bank)
    loss, found = gradients(task, False)
    assert loss.is_meta and all(gradient.is_meta for gradient in found)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_replayed_graph_trains_as_the_eager_step_does(tmp_path):
    options = {"head": "poincare", "steps": 200, "episodes": 2000, "device": "cuda"}
    eager, replayed = (
        hypfsl.run("train", compiled=flag, out=tmp_path / str(flag), **options) for flag in (False, True)
    )
    assert replayed.table.accuracy[0] == pytest.approx(eager.table.accuracy[0], abs=3) and eager.table.accuracy[0] > 60


def test_local_workers_train_what_one_process_does(tmp_path, tiny):
    options = tiny | {"heads": "sphere,euclidean", "seeds": 1, "steps": 20, "train_way": 5, "precision": "float32"}
    one, two = (hypfsl.run("compare", workers=n, out=tmp_path / str(n), **options) for n in (1, 2))
    assert len(list((two.folder / "jobs").glob("*_result.pkl"))) == 2
    assert_close(*(pd.read_csv(run.folder / "sphere-seed0/log.csv").loss[1] for run in (one, two)), rtol=1e-2, atol=0)


def test_workers_on_a_gpu_need_no_shell(tmp_path, tiny, monkeypatch):
    """With `setup`, submitit starts a shell, whose process number is then taken for the job's."""
    import submitit

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.setattr(submitit.LocalExecutor, "submit", lambda self, job: (self.parameters, job))
    config = CompareConfig(workers=2, **tiny | {"device": "auto"})
    jobs = sweeps.submit(dict.fromkeys("abc"), torch.device("cuda:0"), config, tmp_path)
    assert [(job.gpus, [*job.cells]) for _, job in jobs] == [("3", ["a", "c"]), ("5", ["b"])]
    assert not any(parameters.get("setup") for parameters, _ in jobs)


def test_the_slurm_script(tmp_path, tiny, monkeypatch):
    for program in ("sbatch", "srun"):  # stand-ins that accept a job and run nothing
        (tmp_path / program).write_text("#!/bin/sh\necho Submitted batch job 12\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    config = CompareConfig(slurm="gpu-long", **tiny | {"device": "auto"})
    bank = Bank(config)
    cells = {tmp_path / head: resolve(config.convert(TrainConfig, head=head), bank) for head in config.heads}
    jobs = sweeps.submit(cells, bank.device, config, tmp_path / "jobs")
    script = jobs[0].paths.submission_file.read_text()
    for line in ("--array=0-2%3", "--partition=gpu-long", "--gpus-per-node=1", "--signal=USR2@", "--open-mode=append"):
        assert f"#SBATCH {line}" in script
    job = jobs[1].submission().function
    assert [*job.cells] == [tmp_path / "poincare"] and job.checkpoint().function is job


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_data_set_of_tiered_size_is_not_copied_into_memory(tmp_path, monkeypatch):
    def private_mb():
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    class Corner(torch.nn.Linear):
        """A backbone that costs nothing, and notes the memory in use."""

        dim, peak = 3, 0

        def forward(self, images):
            Corner.peak = max(Corner.peak, private_mb())
            return super().forward(images[:, :, 0, 0])

    sizes = {
        "train": (448_695, 351),
        "val": (2000, 97),
        "test": (4000, 160),
    }  # all of val and test would be slow to read
    pixels = torch.from_numpy(np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(779_165, 84, 84, 3)))
    splits = {
        name: Split(pixels[-n:], torch.arange(n) % k, [f"{name}{i}" for i in range(k)])
        for name, (n, k) in sizes.items()
    }
    monkeypatch.setattr(
        "hypfsl.training.bank.load_dataset", lambda *_, **__: ImageData("large", splits, Resize(84), "large")
    )
    monkeypatch.setitem(hypfsl.backbones.networks.BACKBONES, "corner", lambda channels, dim: Corner(3, 3))
    before = private_mb()
    hypfsl.run("train", backbone="corner", steps=5, episodes=20, val_episodes=10, device="cpu", out=tmp_path / "run")
    assert 0 < Corner.peak < before + 1000


def test_a_run_of_format_1_still_opens(tmp_path):
    run = FIXTURES / "run-v1"
    stored = pd.read_csv(run / "train.csv").accuracy[0]
    assert json.loads((run / "config.json").read_text())["format"] == 1 and hypfsl.studies.reports.Report(run).complete
    model, expected = hypfsl.load_model(run), json.loads((FIXTURES / "run-v1-scores.json").read_text())
    features = model.backbone((torch.arange(8 * 256) ** 2 % 251).view(8, 1, 16, 16) / 250)
    assert_close(model.head(features[:5], torch.arange(5), features[5:]), torch.tensor(expected), rtol=1e-3, atol=1e-3)
    # Fonts are drawn a little differently by each release of matplotlib, so the data set is named on purpose.
    again = hypfsl.run("evaluate", run=run, dataset="glyphs", device="cpu", out=tmp_path)
    assert again.table.accuracy[0] == pytest.approx(stored, abs=2)


def test_an_unfinished_run_of_release_0_1_resumes_under_its_own_command(tmp_path):
    run = shutil.copytree(FIXTURES / "run-v1-unfinished", tmp_path / "run")
    record = json.loads((run / "config.json").read_text())
    words = shlex.split(record["command"])
    asked = dict(zip(words[4::3], words[5::3], strict=True)) | {"device": "cpu"}
    # Fonts are drawn a little differently by each release of matplotlib.
    record["identity"]["data"] = hypfsl.load_dataset("glyphs", resize=Resize(16, 1)).fingerprint
    (run / "config.json").write_text(json.dumps(record))
    with pytest.raises(FileExistsError, match="recipe was 'paper', now 'quick'"):
        hypfsl.run("train", out=run, recipe="quick", **asked)
    report = hypfsl.run("train", out=run, **asked)
    fresh = hypfsl.run("train", out=tmp_path / "fresh", recipe="paper", **asked)
    assert report.complete and report.table.recipe[0] == "paper"
    assert_close(*(pd.read_csv(r.folder / "log.csv").loss[1:].tolist() for r in (report, fresh)), rtol=0.05, atol=0)


def test_a_run_stored_without_a_classifier_scale_resumes_at_8(tmp_path, tiny, monkeypatch):
    options, run = tiny | {"epochs": 2, "batch_size": 256, "val_episodes": 200}, tmp_path / "run"
    alone = hypfsl.run("pretrain", out=tmp_path / "alone", classifier_scale=8, **options).folder
    assert not hypfsl.run("pretrain", out=run, time_limit=1e-9, **options).complete
    record = json.loads((run / "config.json").read_text())
    del record["identity"]["classifier_scale"], record["parameters"]["classifier_scale"]
    (run / "config.json").write_text(json.dumps(record))
    sharper = replace(chosen_recipe(PretrainConfig()), classifier_scale=20.0)
    monkeypatch.setattr("hypfsl.training.plan.chosen_recipe", lambda config: sharper)
    assert hypfsl.run("pretrain", out=run, **options).complete
    assert_same_run(alone, run, rtol=0, atol=0)
    classifier = task_of(PretrainConfig(**options)).step.scorer["classes"]
    assert_close(classifier(3 * classifier.weight).diagonal(), torch.full([len(classifier.weight)], 20.0))


@pytest.mark.parametrize("fault", ["raises", "disagrees", "raises later"])
def test_a_faulty_compiler_does_not_cost_the_run(tmp_path, tiny, monkeypatch, caplog, fault):
    def compiled(function, wanted):
        def broken(*arguments):
            if fault == "raises" or (fault == "raises later" and function is loop._features and arguments[3] == 18):
                raise RuntimeError("no kernel")
            return -function(*arguments) if fault == "disagrees" else function(*arguments)

        return broken if wanted else function

    options = tiny | {"steps": 12, "val_every": 4, "sizes": "16,18", "val_episodes": 200}
    eager = hypfsl.run("train", out=tmp_path / "eager", **options)
    monkeypatch.setattr(loop, "_compiled", compiled)
    monkeypatch.setattr("hypfsl.training.plan.can_compile", lambda _: True)
    assert_same_run(
        eager.folder, hypfsl.run("train", compiled=True, out=tmp_path / "run", **options).folder, rtol=0, atol=0
    )
    assert "goes on without it" in caplog.text


def test_the_gpu_check_passes_on_the_cpu(capsys):
    assert main(["check", "--device", "cpu", "--quick"]) == 0
    assert capsys.readouterr().out.count("- ok: ") == 6


def test_a_stored_flat_han_still_mixes_as_it_did(tmp_path):
    model = Model(
        Blueprint("conv4", {"size": 16}, 8, head="ccg_han", options={"geometry": "euclidean", "mix": "scaled"})
    )
    model.save(tmp_path)
    weights, about = read_tensors(tmp_path / "model.safetensors")
    del about["options"]["mix"]  # as release 0.1.0 wrote it
    write_tensors(tmp_path / "model.safetensors", weights, about)
    episode = torch.eye(8)[:5], torch.arange(5), torch.ones(3, 8)
    assert_close(hypfsl.load_model(tmp_path).head(*episode), model.head(*episode))
