"""Rendering sections as one self-contained page, with each figure and table also as files."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from lightning_bio.analysis.figures import encode_data_url, save_figure, use_style
from lightning_bio.analysis.formatting import choose_decimals, format_number
from lightning_bio.outputs import OutputDirectory, escape_csv_formula

PAGE_FILE = "index.html"
FOLLOW_UP_FILE = "compare.yaml"
REPORT_STEMS = (
    "across_sets",
    "comparison",
    "curve",
    "curves",
    "differences",
    "fitness",
    "glia",
    "importance",
    "levels",
    "scores",
    "settings",
    "table",
    "verdicts",
)
"""The names of the sections and tables of a sweep's, a search's or a comparison's report."""

_MAX_ROWS = 200
_LONG_CELL_LENGTH = 26
# A table with more characters than this in a row does not fit a phone, and is stacked there.
_PHONE_ROW_LENGTH = 38
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash ", "~": r"\textasciitilde ", "^": r"\textasciicircum "}
    | {"±": r"$\pm$", "−": "$-$", "→": r"$\to$", "<": "$<$", ">": "$>$"}
)

TextTable = list[list[str]]
"""The rows of a table as text, with its header first."""


@dataclass(frozen=True)
class PageSection:
    """A section of a page. `name` is the stem of its files; further figures get a number too."""

    name: str
    title: str
    caption: str
    content: Figure | list[Figure] | pd.DataFrame


@dataclass(frozen=True)
class Page:
    """A rendered report.

    Attributes:
        sentences: The conclusion. The last sentence may end in a command in backticks.
        files: The contents of each file by name, including `PAGE_FILE`.
        tables: The tables, in the order of the page.
        table_titles: The title of each of `tables`.
        figures: The figures, by the stem of their files.
    """

    sentences: Sequence[str]
    files: dict[str, bytes]
    tables: list[TextTable] = field(default_factory=list)
    table_titles: list[str] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)


def render_page(
    title: str,
    sentences: Sequence[str],
    sections: Iterable[PageSection],
    *,
    config_text: str = "",
    footer: str = "",
    save_figures: bool = True,
    files: Mapping[str, bytes] | None = None,
) -> Page:
    """Render a report.

    Args:
        title: The page's heading.
        sentences: The conclusion, as in `Page`.
        sections: A lazy iterable, so that its figures are created in the style of reports.
        config_text: The job's config.
        footer: A line about the job's runs.
        save_figures: Also save each figure as PNG and PDF, which takes several times as long.
        files: Further files of the report.
    """
    page = Page(sentences, dict(files or {}))
    style_sheet = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>{escape(title)}</title>\n<style>\n{style_sheet}</style>",
        f"<h1>{escape(title)}</h1>",
        f'<div id="answer">{"".join(map(_render_sentence, sentences))}</div>',
    ]
    with use_style():
        for section in sections:
            if isinstance(section.content, pd.DataFrame):
                body = _add_table(page, section, section.content)
            else:
                body = _add_figures(page, section, section.content, save_figures)
            heading = f"<h2>{escape(section.title)}</h2>\n<p>{escape(section.caption)}</p>"
            parts.append(f'<section>\n{heading}\n<div class="wide">\n{body}\n</div>\n</section>')
    parts.append(f'<p id="footer">{escape(footer)}</p>')
    if config_text:
        parts.append(
            f"<details><summary>Config</summary><pre>{escape(config_text)}</pre></details>"
        )
    page.files[PAGE_FILE] = "\n".join([*parts, "</html>\n"]).encode()
    return page


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as a CSV file in which no text is a spreadsheet formula."""
    escaped = table.map(escape_csv_formula).rename(columns=escape_csv_formula)
    return escaped.to_csv(index=False, lineterminator="\n").encode()


def check_report_directory(directory: Path | None, extra_stems: Collection[str] = ()) -> None:
    """Raise `InputError` if a report could overwrite a user's file in `directory`.

    This runs before the job does, so it checks every name that a report may use.
    `extra_stems` are the names of sections that are not in `REPORT_STEMS`.
    """
    if directory is None:
        return
    stems = "|".join(map(re.escape, [*REPORT_STEMS, *extra_stems]))
    pattern = re.compile(rf"index\.html|compare\.yaml|({stems})(_\d+)*\.(csv|tex|png|pdf)")
    names = sorted(path.name for path in directory.glob("*") if pattern.fullmatch(path.name))
    OutputDirectory(directory, "report").check_writable(names)


def write_report_files(files: Mapping[str, bytes], directory: Path) -> None:
    """Write a report's `files`, and delete the other unmodified files of an earlier report."""
    output_directory = OutputDirectory(directory, "report")
    output_directory.write_files(files)
    output_directory.remove_other_files(files)


def _render_sentence(sentence: str) -> str:
    """Return `sentence` as an HTML paragraph, with any final command in backticks as code."""
    text, *command = re.split(r"`([^`]*)`$", sentence)[:2]
    code = f"<code>{escape(command[0])}</code>" if command else ""
    return f"\n<p>{escape(text)}{code}</p>"


def _add_figures(
    page: Page, section: PageSection, figures: Figure | list[Figure], save_figures: bool
) -> str:
    """Add `figures` and their files to `page`, and return their HTML."""
    images = []
    for number, figure in enumerate(figures if isinstance(figures, list) else [figures], 1):
        stem = section.name if number == 1 else f"{section.name}_{number}"
        page.figures[stem] = figure
        # An image shrinks only while its text stays legible, and then scrolls.
        style = f"min-width: {0.8 * figure.get_figwidth():.2f}in"
        source = encode_data_url(figure)
        images.append(f'<img alt="{escape(section.title)}" style="{style}" src="{source}">')
        # Any layout engine has run. Even the placeholder engine would cost a draw at each save.
        figure.set_layout_engine(None)
        if save_figures:
            page.files[f"{stem}.png"] = save_figure(figure, "png")
            page.files[f"{stem}.pdf"] = save_figure(figure, "pdf")
    return "\n".join(images)


def _add_table(page: Page, section: PageSection, table: pd.DataFrame) -> str:
    """Add `table` and its files to `page`, and return its HTML."""
    header = list(map(str, table.columns))
    columns = [_format_column(values) for _, values in table.items()]
    rows = [list(row) for row in zip(*columns, strict=True)]
    page.tables.append([header, *rows])
    page.table_titles.append(section.title)
    page.files[f"{section.name}.csv"] = encode_csv(table)
    page.files[f"{section.name}.tex"] = _encode_latex(header, rows)
    html = _render_table(header, [column[:_MAX_ROWS] for column in columns])
    if len(rows) > _MAX_ROWS:
        html += f"\n<p>The other rows are in {escape(section.name)}.csv.</p>"
    return html


def _format_column(values: pd.Series) -> list[str]:
    """Format `values` as text. All floats get the same number of decimals."""
    if not pd.api.types.is_float_dtype(values):
        return ["" if pd.isna(value) else str(value) for value in values]
    smallest = min((abs(value) for value in values if abs(value) > 0), default=0)
    # A small value, such as a learning rate, keeps two significant digits.
    decimals = max(choose_decimals(values), min(choose_decimals([smallest]) - 2, 5))
    return [format_number(value, decimals) for value in values]


def _render_table(header: Sequence[str], columns: Sequence[Sequence[str]]) -> str:
    """Return the HTML of a table, from its `header` and the cells in each of its `columns`."""
    is_text = [any(re.match(r"[^\W\d]", cell) for cell in column) for column in columns]

    def render_cell(tag: str, index: int, text: str) -> str:
        classes = ["words"] if is_text[index] else []
        if len(text) > _LONG_CELL_LENGTH:
            classes.append("long")
        attributes = f'class="{" ".join(classes)}" data-label="{escape(header[index])}"'
        return f"<{tag} {attributes}>{escape(text)}</{tag}>"

    def render_row(tag: str, row: Sequence[str]) -> str:
        cells = (render_cell(tag, index, text) for index, text in enumerate(row))
        return f"<tr>{''.join(cells)}</tr>"

    row_length = sum(
        max(map(len, [name, *column])) + 2 for name, column in zip(header, columns, strict=True)
    )
    table_class = "stacked" if row_length > _PHONE_ROW_LENGTH else ""
    rows = [render_row("td", row) for row in zip(*columns, strict=True)]
    head = f"<thead>{render_row('th', header)}</thead>"
    return "\n".join([f'<table class="{table_class}">', head, *rows, "</table>"])


def _encode_latex(header: Sequence[str], rows: Sequence[Sequence[str]]) -> bytes:
    """Return `header` and `rows` as a LaTeX `tabular` for the booktabs package."""

    def format_row(row: Sequence[str]) -> str:
        line = " & ".join(cell.translate(_LATEX_ESCAPES) for cell in row) + r" \\"
        # After a row terminator or a rule, LaTeX would parse `[` or `*` as that command's argument.
        return re.sub(r"^(?= *[\[*])", "{}", line)

    lines = [
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
        r"\toprule",
        format_row(header),
        r"\midrule",
        *map(format_row, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "".join(f"{line}\n" for line in lines).encode()
