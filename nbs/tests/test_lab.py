"""The book in JupyterLab: its pictures and links are served, and no edit is lost."""

import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import ProxyHandler, Request, build_opener

import jupytext
import nbformat
import pytest

from hypfsl.tools.twins import sync

ROOT = Path(__file__).parents[2]


@pytest.fixture
def lab(tmp_path):
    """The address and the token of a server that was started by `make lab`'s own command."""
    recipe = subprocess.run(["make", "-sn", "-o", "install", "lab"], cwd=ROOT, capture_output=True, text=True).stdout
    command = [Path(sys.executable).with_name("jupyter"), *shlex.split(recipe.splitlines()[-1])[1:]]
    private = dict.fromkeys(("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR"), str(tmp_path))
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    with subprocess.Popen([*command, *options], cwd=ROOT, env=os.environ | private) as server:
        try:
            while not (found := [path for path in tmp_path.glob("jpserver-*.json") if path.stat().st_size]):
                assert server.poll() is None
                time.sleep(0.2)
            yield json.loads(found[0].read_text())
        finally:
            server.terminate()


def test_jupyterlab_serves_every_picture_and_link(lab):
    targets = set()
    for page in [ROOT / "README.md", *(ROOT / "nbs").glob("*.md"), *(ROOT / "nbs").glob("[!.]*/*.md")]:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
        here = f"{lab['url']}files/{page.relative_to(ROOT).as_posix()}"
        targets |= {urljoin(here, link) for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose)}
    assert sum(target.endswith(".png") for target in targets) > 3 and len(targets) > 80
    for target in targets:
        request = Request(target, headers={"Authorization": f"token {lab['token']}"})
        with build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
            assert reply.read() == (ROOT / target.partition("/files/")[2]).read_bytes()


def test_no_sync_loses_an_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    twin, notebook = Path("a.md"), Path("a.ipynb")

    def save_notebook(prose=None):
        content = nbformat.read(notebook, 4)
        content.cells[0].source = prose or content.cells[0].source
        content.cells[1].outputs = [nbformat.v4.new_output("stream", text="2")]
        nbformat.write(content, notebook)

    def prose():
        return [jupytext.read(file).cells[0].source for file in (twin, notebook)]

    twin.write_text(
        (ROOT / "nbs/index.md").read_text(encoding="utf-8").partition("#")[0] + "one\n\n```python\n1 + 1\n```\n"
    )
    sync(["a.md"])
    twin.write_text(twin.read_text().replace("one", "two"))
    save_notebook()  # as an autosave would: it is now the newer file
    sync(["a.md"])
    assert prose() == ["two", "two"] and nbformat.read(notebook, 4).cells[1].outputs

    save_notebook("three")
    twin.touch()
    sync(["a.md"])
    assert prose() == ["three", "three"]

    save_notebook("four")
    twin.write_text(twin.read_text().replace("three", "five"))
    with pytest.raises(SystemExit, match="both the twin and the notebook"):
        sync(["a.md"])
    assert prose() == ["five", "four"]
