"""Write docs/api.md from the signatures and docstrings of the public API."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from inspect import Parameter
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning_bio
from lightning_bio import biophysics, data, estimators, models, nn
from lightning_bio.api import calls
from lightning_bio.api.activity import Activity
from lightning_bio.api.results import Results
from lightning_bio.inference import Predictor
from lightning_bio.jobs.compare.candidates import Compare
from lightning_bio.jobs.sweep import Sweep
from lightning_bio.optim.swarm import ParticleSwarm, SwarmSettings
from lightning_bio.search.settings import Search

PAGE_PATH = Path(__file__).parent.parent / "docs" / "api.md"
_INTRODUCTION = """# API reference

This page has every public signature and default; `python scripts/api_reference.py` generates it
from the docstrings.

```sh
lightning-bio fit --model GliaMLP --model.glia=2 --data Digits --data.batch_size=64
```

A model's argument `glia` is `--model.glia` on the command line, and a DataModule's arguments are
likewise under `--data.`. Inherited options are listed once, with the base class. Where a subclass
changes an inherited default, its own table says so."""
_VARIADIC_KINDS = Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD
_RETURNED_CLASSES = Results, Predictor, Activity  # users do not construct these
_DOCUMENTED_MEMBERS: dict[object, list[str]] = {
    Results: ["model"],
    Predictor: ["predict", "encode", "classes", "targets"],
    Activity: ["figures"],
    models.Supervised: ["make_network", "build"],
    models.GliaRNN: ["sample"],
    data.SupervisedData: ["load"],
    nn.DendriticLinear: ["dense_weight"],
    nn.SingleBranchNeuron: ["margin"],
    nn.GliaRNNLayer: ["forward"],
    nn.GliaLSTMLayer: ["forward"],
    biophysics.Tripartite: ["simulate"],
}


type Definition = Callable[..., Any]
"""A function or a class."""


def render_page() -> str:
    """Return the Markdown of the whole reference."""
    sections = _list_sections()
    blocks = [_INTRODUCTION, " · ".join(map(_format_link, sections))]
    for title, (introduction, public) in sections.items():
        blocks += [f"## {title}", introduction]
        # Each base class precedes the first class that inherits its options.
        definitions: list[Definition] = []
        for definition in public:
            definitions += [*reversed(list_option_bases(definition)), definition]
        for definition in dict.fromkeys(definitions):
            blocks += _render_entry(definition, public)
    return "\n\n".join(filter(None, blocks)) + "\n"


def list_option_bases(definition: Definition) -> list[type]:
    """Return the bases whose options `definition` takes, by `**kwargs` or by their `__init__`."""
    classes: tuple[type, ...] = getattr(definition, "__mro__", ())
    bases = []
    for base in classes:
        if "__init__" not in vars(base) or not base.__module__.startswith("lightning_bio"):
            continue
        _, tables = _parse_docstring(base)
        if base is not definition and tables["Args"]:
            bases.append(base)
        if all(parameter.kind is not Parameter.VAR_KEYWORD for parameter in _list_parameters(base)):
            break
    return bases


def collect_defaults(definition: Definition) -> dict[str, object]:
    """Return the effective default of each option of `definition`, inherited ones included."""
    owners: list[Definition] = [*reversed(list_option_bases(definition)), definition]
    defaults = {}
    for owner in owners:
        for parameter in _list_parameters(owner):
            if parameter.default is not Parameter.empty:
                defaults[parameter.name] = parameter.default
    return defaults


def _list_sections() -> dict[str, tuple[str, Sequence[Definition]]]:
    """Return each section's introduction and public definitions, by title."""
    function_names = dict.fromkeys(["fit", "sweep", "search", "compare", *lightning_bio.__all__])
    functions = [getattr(calls, name) for name in function_names]
    return {
        "Functions": (
            "In `lightning_bio`. " + _get_docstring(calls).partition("\n\n")[2],
            functions,
        ),
        "Job options": (
            "The keywords of `sweep`, `search` and `compare`. On the command line they are under"
            " `--sweep.`, `--search.` and `--compare.`.",
            [Sweep, Search, Compare],
        ),
        "Returned objects": ("What the jobs, `load` and `activity` return.", _RETURNED_CLASSES),
        "Models": _list_exports(models, last=[models.Population, models.MemberData, models.Swarms]),
        "DataModules": _list_exports(data, last=[data.Splits]),
        "Layers": _list_exports(nn),
        "Samplers and pruners": _list_exports(import_module("lightning_bio.search")),
        "Estimators": (
            "In `lightning_bio.estimators`.",
            [estimators.BioClassifier, estimators.BioRegressor],
        ),
        "Optimizers": ("In `lightning_bio.optim.swarm`.", [ParticleSwarm, SwarmSettings]),
        "Biophysics": _list_exports(biophysics),
    }


def _list_exports(module: ModuleType, last: Sequence[type] = ()) -> tuple[str, list[Definition]]:
    """Return the section of `module`, whose exports are sorted by name except for `last`."""
    exports = [getattr(module, name) for name in sorted(module.__all__)]
    first = [definition for definition in exports if definition not in last]
    return f"In `{module.__name__}`.", [*first, *last]


def _render_entry(definition: Definition, public: Sequence[Definition]) -> Iterator[str]:
    """Yield the Markdown blocks of `definition`, which is in `public` or is a base of one."""
    description, tables = _parse_docstring(definition)
    bases = list_option_bases(definition)
    is_public = definition in public
    is_constructed = definition not in _RETURNED_CLASSES
    inherits_all_options = bases and "__init__" not in vars(definition)
    yield f"### {_format_title(definition, public)}"
    if is_public and is_constructed:
        yield _render_signature(definition)
    yield description
    if is_constructed and not inherits_all_options and tables["Args"]:
        yield _render_arguments(definition, tables["Args"], is_public)
    if bases:
        links = [_format_link(_format_title(base, public)) for base in bases]
        yield f"Inherited options: {'; '.join(links)}."
    if not inherits_all_options:
        rows = [[f"`{name}`", meaning] for name, meaning in tables["Attributes"].items()]
        yield _render_table(["Attribute", "Meaning"], rows)
    yield _render_members(definition)


def _format_title(definition: Definition, public: Sequence[Definition]) -> str:
    if definition in public:
        return definition.__name__
    names = [subclass.__name__ for subclass in public if definition in list_option_bases(subclass)]
    return "Shared by " + " and ".join(names)


def _format_link(title: str) -> str:
    return f"[{title}](#{title.lower().replace(' ', '-')})"


def _list_parameters(definition: Definition) -> list[Parameter]:
    """Return the parameters of `definition` without `self`, with default factories evaluated."""
    function = definition.__init__ if inspect.isclass(definition) else definition
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    if dataclasses.is_dataclass(definition):
        for field in dataclasses.fields(definition):
            if callable(field.default_factory):
                default = field.default_factory()
                parameters[field.name] = parameters[field.name].replace(default=default)
    return list(parameters.values())


def _format_call(name: str, definition: Definition) -> str:
    """Return `name` followed by the parameters of `definition`, without annotations."""
    parameters = [
        parameter.replace(annotation=Parameter.empty) for parameter in _list_parameters(definition)
    ]
    return f"{name}{inspect.Signature(parameters)}"


def _render_signature(definition: Definition) -> str:
    call = _format_call(definition.__name__, definition)
    lines = textwrap.fill(call, 96, subsequent_indent="    ", break_on_hyphens=False)
    return f"```text\n{lines}\n```"


def _render_arguments(definition: Definition, meanings: dict[str, str], is_public: bool) -> str:
    """Return the table of the parameters of `definition`, described by its Args, `meanings`."""
    bases = list_option_bases(definition)
    inherited_defaults = collect_defaults(bases[0]) if bases else {}
    rows = []
    for parameter in _list_parameters(definition):
        name = parameter.name
        is_required = parameter.default is Parameter.empty
        is_variadic = parameter.kind in _VARIADIC_KINDS
        if name not in meanings and (is_variadic or (is_required and not is_public)):
            continue  # passed on to a base class, or supplied by a subclass
        if is_variadic:
            default = ""
        elif is_required:
            default = "required"
        else:
            default = f"`{parameter.default!r}`"
        if inherited_defaults.get(name, parameter.default) != parameter.default:
            default += f" (base class: `{inherited_defaults[name]!r}`)"
        annotation = inspect.formatannotation(parameter.annotation)
        unqualified_annotation = re.sub(r"\b(?:\w+\.)+(?=\w)", "", annotation)
        rows.append([f"`{name}`", f"`{unqualified_annotation}`", default, meanings.get(name, "")])
    return _render_table(["Argument", "Type", "Default", "Meaning"], rows)


def _render_members(definition: Definition) -> str:
    rows = []
    for name in _DOCUMENTED_MEMBERS.get(definition, ()):
        member = getattr(definition, name)
        label = _format_call(name, member) if callable(member) else name
        rows.append([f"`{label}`", " ".join(_get_docstring(member).split())])
    return _render_table(["Method or property", "Meaning"], rows)


def _render_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table, or the empty string if `rows` is empty."""
    if not rows:
        return ""
    separator = "|---" * len(header) + "|"
    return "\n".join([_format_row(header), separator, *map(_format_row, rows)])


def _format_row(cells: list[str]) -> str:
    escaped_cells = [cell.replace("|", r"\|") for cell in cells]
    return f"| {' | '.join(escaped_cells)} |"


def _get_docstring(owner: object) -> str:
    return inspect.cleandoc(owner.__doc__ or "")


def _parse_docstring(definition: Definition) -> tuple[str, dict[str, dict[str, str]]]:
    """Return the description of `definition` as Markdown, and its Args and Attributes entries."""
    paragraphs: list[str] = []
    tables: dict[str, dict[str, str]] = {"Args": {}, "Attributes": {}}
    for paragraph in _get_docstring(definition).split("\n\n"):
        heading, _, body = paragraph.partition(":\n")
        if heading in tables:
            for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)):
                name, _, meaning = entry.partition(":")
                tables[heading][name] = " ".join(meaning.split())
        elif re.match(r"\s*\S+(, \S+)? += ", paragraph):  # equations
            paragraphs.append(f"```text\n{textwrap.dedent(paragraph)}\n```")
        else:
            paragraphs.append(re.sub(r"<(?=\w+>)", r"\\<", paragraph))  # not an HTML tag
    return "\n\n".join(paragraphs), tables


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
