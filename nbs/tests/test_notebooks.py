"""Every lesson runs against the shipped code, and everything generated is current."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jupytext
import nbclient
import nbformat
import pytest

from hypfsl.tools.catalogue import EXPERIMENTS, find
from hypfsl.tools.page import pages
from hypfsl.tools.reference import REFERENCE, reference_page

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(
    path
    for path in (ROOT / "nbs").rglob("*.ipynb")
    if not {".ipynb_checkpoints", "outputs"} & {*path.relative_to(ROOT).parts}
)
LESSONS = [path for path in NOTEBOOKS if path.parent.name != "experiments"]
PAGES = [ROOT / "README.md", *(ROOT / "nbs/manual").glob("*.md"), *(path.with_suffix(".md") for path in NOTEBOOKS)]


def short(path):
    return path.relative_to(ROOT).as_posix()


def as_script(path):
    """A lesson's code, with the shipped module in place of each exported cell."""
    module, parts = None, ["import matplotlib.pyplot as plt; plt.switch_backend('agg')"]
    for source in (cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"):
        if found := re.match(r"#\s?\| default_exp (\S+)", source):
            module = f"hypfsl.{found[1]}".removesuffix(".__init__")
        elif re.match(r"#\s?\| export", source):
            names = f"vars(__import__('importlib').import_module({module!r})).items()"
            source = f"globals().update({{k: v for k, v in {names} if not k.startswith('__')}})"
        parts.append(source)
    return "\n".join([*parts, "for number in plt.get_fignums(): plt.figure(number).canvas.draw()"])


@pytest.mark.parametrize("path", [path for path in LESSONS if path.name != "index.ipynb"], ids=short)
def test_lesson(path, tmp_path, fresh_process):
    (tmp_path / "lesson.py").write_text(as_script(path), encoding="utf-8")
    process = fresh_process("import runpy; runpy.run_path('lesson.py', run_name='__main__')")
    process.join(600)
    assert process.exitcode == 0, (tmp_path / "stderr").read_text()[-4000:]


def test_the_tour_runs_in_a_kernel(tmp_path):
    tour = nbformat.read(ROOT / "nbs/index.ipynb", 4)
    nbclient.NotebookClient(tour, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()


def test_each_folder_exports_the_package_of_its_name():
    for path in LESSONS:
        for module in re.findall(r"#\| default_exp (\S+)", path.with_suffix(".md").read_text(encoding="utf-8")):
            assert module.rpartition(".")[0] == re.sub(r"^\d_|^api$", "", path.parent.name), short(path)


def test_modules_and_public_definitions_have_docstrings():
    for path in (path for path in ROOT.glob("hypfsl/**/*.py") if path.stat().st_size and path.name != "_modidx.py"):
        module = ast.parse(path.read_bytes())
        public = [n for n in module.body if isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name[0] != "_"]
        assert all(map(ast.get_docstring, [module, *public])), short(path)


def test_twins_are_current():
    for path in NOTEBOOKS:
        notebook, twin = (
            [(c.cell_type, c.source) for c in jupytext.read(p).cells] for p in (path, path.with_suffix(".md"))
        )
        assert notebook == twin, f"{short(path)} differs from its twin: run make sync"


def test_package_is_current(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for path in LESSONS:
        (tmp_path / short(path)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / short(path))
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    fresh, committed = (
        {path.relative_to(top): path.read_bytes() for path in top.glob("hypfsl/**/*.py") if path.name != "_modidx.py"}
        for top in (tmp_path, ROOT)
    )
    stale = [str(path) for path in fresh | committed if fresh.get(path) != committed.get(path)]
    assert len(fresh) > 1 and not stale, "run make sync"


def test_lessons_show_their_figures_and_no_noise():
    for path in LESSONS:
        for cell in (cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"):
            if "plt.subplots(" in cell.source and not re.match(r"#\s?\| export", cell.source):
                assert any("image/png" in out.get("data", {}) for out in cell.outputs), f"{short(path)}: make figures"
            printed = "".join(out.get("text", "") + out.get("ename", "") for out in cell.outputs)
            assert not re.search(r"Warning|Error$|it/s|site-packages|/tmp", printed), short(path)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_parameters_cell_shows_the_defaults(name):
    (cell,) = (c for c in nbformat.read(ROOT / f"nbs/experiments/{name}.ipynb", 4).cells if c.metadata.get("tags"))
    shown = {}
    exec(cell.source, {}, shown)
    assert cell.metadata.tags == ["parameters"]
    assert shown == {key: field.default for key, field in find(name)[0].model_fields.items()}


def test_generated_pages_are_current():
    for path, text in pages(ROOT / "outputs/results", ROOT).items():
        assert path.read_text(encoding="utf-8") == text, "run: hypfsl reproduce --publish"
    assert (ROOT / REFERENCE).read_text(encoding="utf-8") == reference_page(), "run make sync"


def test_the_readmes_figures_are_those_of_the_tables():
    def numbers(text):
        return {*re.findall(r"\d+\.\d+|\d+(?=×)", text)}

    measured = " ".join(pages(ROOT / "outputs/results", ROOT).values())
    found = (ROOT / "README.md").read_text(encoding="utf-8").partition("## What we found")[2].partition("\n## ")[0]
    assert len(numbers(found)) > 10 and not numbers(found) - {*re.findall(r"\d+\.?\d*", measured)}


def test_the_lessons_lead_from_the_first_to_the_last():
    page, read = ROOT / "nbs/1_geometry/01_poincare.md", []
    while page.parent.name != "9_photos":
        assert page not in read
        read.append(page)
        last = re.findall(r"\]\(([^)#]*)\.ipynb\)", page.read_text(encoding="utf-8").rpartition("```")[2])[-1]
        page = (page.parent / f"{last}.md").resolve()
    contents = (ROOT / "nbs/index.md").read_text(encoding="utf-8")
    course = {ROOT / f"nbs/{name}.md" for name in re.findall(r"\(([1-8]_[^)]*)\.ipynb\)(?!\\\*)", contents)}
    assert len(course) > 30 and not course - {*read}


def test_links_lead_somewhere():
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), f"{short(page)} links to {target}"
            if anchor:  # JupyterLab and GitHub name headings differently, so only an explicit anchor works in both
                assert f'<a id="{anchor}"></a>' in path.with_suffix(".md").read_text(encoding="utf-8"), (page, anchor)
