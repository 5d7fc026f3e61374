import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never see the user's cache or data."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HYPFSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("HYPFSL_DATA", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny():
    """Parameters that make an experiment take a moment."""
    return {"image_size": 16, "episodes": 20, "val_episodes": 10, "device": "cpu"}


@pytest.fixture
def fresh_process(tmp_path):
    """Start code in a scratch folder, in a process that is forked from one with the slow imports done."""
    context, started = multiprocessing.get_context("forkserver"), []
    slow = ["torch._dynamo", "torchvision", "pandas", "matplotlib.pyplot", "scipy.stats", "pytest", "IPython"]
    context.set_forkserver_preload([*slow, "hypfsl.studies.compare"])

    def start(code):
        setup = f"import os; os.environ.update({dict(os.environ)!r}); os.chdir({str(tmp_path)!r}); "
        setup += "os.dup2(os.open('stderr', os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)\n"
        started.append(context.Process(target=exec, args=(setup + code, {})))
        started[-1].start()
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def shell(tmp_path):
    """Run one of this environment's commands in a scratch folder; keywords become `-p KEY VALUE`."""

    def run(program, *words, ok=True, env=None, **parameters):
        flags = [word for key, value in parameters.items() for word in ("-p", key, value)]
        command = [Path(sys.executable).with_name(program), *map(str, [*words, *flags])]
        # ipykernel handles its streams differently when it finds itself under pytest.
        environment = {key: value for key, value in os.environ.items() if key != "PYTEST_CURRENT_TEST"} | (env or {})
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
        assert (done.returncode == 0) == ok, done.stdout + done.stderr
        return done

    return run
