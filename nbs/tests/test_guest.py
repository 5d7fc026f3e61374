"""The package inside someone else's program: their subclasses count, and their settings stay."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import hypfsl
from hypfsl.geometry import poincare
from hypfsl.training.registry import HEADS

EPISODE = torch.tensor([[1.0, 0], [0, 2]]), torch.arange(2), torch.tensor([[3.0, 4]])


def test_a_subclass_of_the_sphere_is_obeyed():
    class Angle(hypfsl.Sphere):
        def between(self, x, y):
            return (x @ y.mT / self.radius**2).acos()

    assert_close(hypfsl.make_head(Angle(), 2)(*EPISODE), -torch.tensor([[0.6, 0.8]]).acos())


@pytest.mark.parametrize("name", [None, "set_han", "ccg_han"])
def test_a_curvature_that_is_a_parameter_belongs_to_the_head(name):
    c = nn.Parameter(torch.tensor(0.05))
    options = {"curvature": "fixed", "m": 1} if name == "ccg_han" else {}
    ball = hypfsl.PoincareBall(c)
    head = hypfsl.make_head(name, 2, geometry=ball, **options) if name else hypfsl.make_head(ball, 2)
    assert any(weight is c for weight in head.parameters())
    before = head(*EPISODE)
    before[0, 0].backward()
    (key,) = (key for key in head.state_dict() if key.endswith("_c"))
    head.load_state_dict(head.state_dict() | {key: torch.tensor(0.2)})
    assert c.grad != 0 and not torch.allclose(head(*EPISODE), before)
    with pytest.raises(ValueError, match="to learn c"):
        hypfsl.make_head("poincare", 2, c=c)


def test_the_textbook_formulas_have_true_gradients_in_c_and_refuse_outside_points():
    x, y = torch.tensor([[0.3, 0.1], [-0.2, 0.6]], dtype=torch.float64)
    for function in (
        lambda c: poincare.distance(x, y, c),
        lambda c: poincare.logmap0(x, c),
        lambda c: poincare.mobius_scale(2.0, x, c),
        lambda c: hypfsl.PoincareBall(c).points(3 * y),
    ):
        assert torch.autograd.gradcheck(function, torch.tensor(0.7, dtype=torch.float64, requires_grad=True))
    for call in (lambda: poincare.distance(x, 100 * y, 1.0), lambda: poincare.logmap0(2 * y, 1.0)):
        with pytest.raises(ValueError, match="outside the ball"):
            call()


def test_a_run_leaves_the_generator_and_the_default_type_alone(tmp_path, tiny):
    options = tiny | {"head": "ccg_han", "steps": 3, "val_episodes": 200}
    plain = hypfsl.run("train", out=tmp_path / "plain", **options)
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        wide = hypfsl.run("train", out=tmp_path / "wide", **options)
        hypfsl.analysis.diagnose(wide.folder)
        weights = hypfsl.load_model(wide.folder).state_dict()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(weights, hypfsl.load_model(plain.folder).state_dict(), rtol=0, atol=0)


def test_library_calls_leave_the_allocator_and_the_warnings_alone(tmp_path):
    code = """
import sys, warnings
import timm, torch, hypfsl
from hypfsl.core import process

process.ctypes = None  # any use of the allocator now fails
timm.models._hub.save_for_hf(timm.create_model("test_resnet"), sys.argv[1], safe_serialization=True)
images, labels = torch.randint(256, (8, 16, 16, 3), dtype=torch.uint8), torch.arange(2).repeat(4)
features = hypfsl.evaluation.embed(hypfsl.make_backbone("conv4"), images, torch.device("cpu"))
hypfsl.evaluation.accuracies(hypfsl.make_head("sphere", 64), features, hypfsl.Sampler(labels, 2, 1, 1), 5)
classifier, before = hypfsl.FewShotClassifier(sys.argv[1]), list(warnings.filters)
classifier.fit(images, labels).predict(images)
assert warnings.filters == before
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)


def test_a_users_head_is_tuned_and_trained_as_ours_are(tmp_path, tiny, monkeypatch):
    shapes = set()

    class Mine(hypfsl.Head):
        train_queries, train_shots = "mixed", (2,)

        def __init__(self, dim: int, sign: int = -1):
            super().__init__(dim)
            self.sign, self.scale = sign, nn.Parameter(torch.ones(()))

        def search_space(self, features):
            return {"sign": [-1, 1]}  # the default picks the farthest class

        def score(self, support, member, query):
            if self.training:
                shapes.add(support.shape[-2])
            return -self.sign * self.scale * torch.cdist(query, member.float() @ support / member.float().sum(-1, True))

    monkeypatch.setitem(HEADS, "mine", Mine)
    backbone = hypfsl.run("train", steps=5, out=tmp_path / "backbone", **tiny).folder
    options = tiny | {"backbone": backbone, "heads": ["mine", "mine(sign=-1)"], "steps": 2, "seeds": 1}
    table = hypfsl.run("compare", out=tmp_path / "run", **options).table
    assert table.options.tolist() == ["mine(sign=1)", "mine(sign=-1)"] and shapes == {5, 10}


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_callers_autocast_changes_no_score(name, dtype):
    torch.manual_seed(0)
    head, episode = hypfsl.make_head(name, 16), (30 * torch.randn(5, 16), torch.arange(5), 30 * torch.randn(9, 16))
    with torch.autocast("cpu", dtype):
        scores = head(*episode)
    assert torch.equal(scores, head(*episode))
