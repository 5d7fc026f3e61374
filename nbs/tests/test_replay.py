"""A replayed step runs no Python. Without a GPU, we check that it needs none."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from hypfsl.core.process import seeded
from hypfsl.training.bank import Bank
from hypfsl.training.loop import run_steps
from hypfsl.training.parameters import PretrainConfig, TrainConfig
from hypfsl.training.plan import resolve
from hypfsl.training.sweeps import make_task


class Tape(TorchDispatchMode):
    """Stands in for a CUDA graph: after two real steps it records a third, and then repeats it with no Python."""

    def __init__(self):
        super().__init__()
        self.calls, self.operations = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if operation.namespace == "aten":
            self.operations.append((operation, (args, kwargs or {}), result))
        return result

    def __call__(self, function, *arguments):
        self.calls += 1
        if self.calls < 3:
            return function(*arguments)
        if self.calls == 3:
            with self:
                self.arguments, self.loss = arguments, function(*arguments)
            return self.loss
        now = {id(old): new for old, new in zip(self.arguments, arguments, strict=True) if torch.is_tensor(old)}
        with torch.no_grad():
            for operation, given, result in self.operations:
                args, kwargs = tree_map(lambda x: now.get(id(x), x), given)
                pairs = zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True)
                now.update({id(old): new for old, new in pairs if torch.is_tensor(old)})
        return now[id(self.loss)]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (TrainConfig, {"head": "poincare(learn_c=True)"}),
        (TrainConfig, {"head": "ccg_han(transductive=True, m=20)", "recipe": "paper"}),
        (TrainConfig, {"head": "sphere(centre=True)", "optimiser": "sgd"}),
        (PretrainConfig, {}),
    ],
)
def test_a_recorded_step_trains_as_a_fresh_one_does(tiny, monkeypatch, kind, changes):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    config = kind.parse(tiny | {"precision": "float32", "sizes": "16"} | changes)
    bank, ends = Bank(config), []
    for replay in (lambda function, *arguments: function(*arguments), Tape()):
        with seeded(0):
            task = make_task(resolve(config, bank), bank)
            task.replay = replay
            ends.append((run_steps(task, 0, 7), task.step.state_dict()))
    assert_close(*ends)
