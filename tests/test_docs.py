"""The manual's links lead somewhere, and its examples run."""

import re
import shlex
from pathlib import PurePath

import pytest

from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def extract_code_blocks(page_name, language):
    text = (ROOT / "docs" / page_name).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [heading.replace(",", "").replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in list_anchors(target), path


def test_equations_page_names_existing_modules_and_tests():
    text = (ROOT / "docs/equations.md").read_text()
    references = re.findall(r"`([\w/]+\.py)(?:::(\w+))?`", text)
    assert len(references) > 40
    for path, test_name in references:
        if test_name:
            assert f"def {test_name}(" in (ROOT / "tests" / path).read_text()
        else:
            assert (ROOT / "lightning_bio" / path).exists()


@pytest.mark.parametrize("is_registered", [False, True])
def test_example_layer_trains_as_one_population(cli, write_module, is_registered):
    source, registration = extract_code_blocks("architecture.md", "python")
    (command,) = extract_code_blocks("architecture.md", "sh")
    _, *words = shlex.split(command.replace("\\\n", ""))
    args = [PurePath(word) for word in words]  # `cli` would split a string at its spaces
    if is_registered:
        source += registration
        args.append('--sweep.grid={"model.network.width":[8,16]}')
    write_module("my_layers", source)

    runs = cli.run(*args, "--trainer.max_epochs=15")

    tags = [cli.get_run(run).data.tags for run in runs]
    assert len(runs) == 6
    assert len({run_tags["resume.group"].split()[0] for run_tags in tags}) == 1
    assert (
        tags[0]["plan"] == "trains as a population, in the kernel, with layer 2 (Adapting) in torch"
    )
    assert min(run["metrics"]["val/accuracy"] for run in runs) > 0.3


@pytest.mark.slow
def test_population_example_runs():
    (code,) = extract_code_blocks("populations.md", "python")
    namespace = {}
    exec(code, namespace)
    assert namespace["models"][0].network[1].weight.isfinite().all()


def test_python_page_examples_run(client):
    namespace = {}
    for code in extract_code_blocks("python.md", "python"):
        exec(code, namespace)
    assert namespace["activity"].glia["rate"].between(0, 1).all()
