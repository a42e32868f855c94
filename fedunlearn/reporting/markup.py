"""A table as Markdown and as LaTeX, with user-supplied text escaped."""

import re
from collections.abc import Callable, Sequence

import pandas as pd

from fedunlearn.reporting.table import CI, format_cell, get_brief_headings, select_brief_metrics

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # `\\` would parse them as its options
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "±": r"$\pm$",
    }
)


def to_markdown(
    rows: pd.DataFrame, labels: Sequence[str], caption: str = "", spread: str = CI
) -> bytes:
    """Return the brief columns of `rows` as a Markdown table. `labels` name each row."""
    header, *body = _format_cells(rows, labels, _escape_markdown, spread)
    rule = [{"l": "---", "r": "---:"}[alignment] for alignment in _get_alignments(rows, labels)]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *body)]
    return "\n".join([*lines, *(["", caption] if caption else []), ""]).encode()


def to_latex(
    rows: pd.DataFrame, labels: Sequence[str], caption: str = "", spread: str = CI
) -> bytes:
    """Return the brief columns of `rows` as a booktabs table. `labels` name each row."""
    header, *body = _format_cells(rows, labels, _escape_latex, spread)
    stacked_header = [r"\shortstack{" + r"\\".join(text.split()) + "}" for text in header]
    header_line, *body_lines = (" & ".join(cells) + r" \\" for cells in (stacked_header, *body))
    lines = [
        rf"% Needs \usepackage{{booktabs,graphicx}}. {caption}".strip(),
        r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join(_get_alignments(rows, labels))}}}",
        r"\toprule",
        header_line,
        r"\midrule",
        *body_lines,
        r"\bottomrule",
        r"\end{tabular}}",
    ]
    return "\n".join([*lines, ""]).encode()


def _format_cells(
    rows: pd.DataFrame, labels: Sequence[str], escape: Callable[[str], str], spread: str
) -> list[list[str]]:
    columns = get_brief_headings(rows, labels)
    body = [[format_cell(row, name, spread) for name in columns] for _, row in rows.iterrows()]
    lines = [list(columns.values()), *body]
    return [[escape(" ".join(text.split())) for text in line] for line in lines]


def _get_alignments(rows: pd.DataFrame, labels: Sequence[str]) -> list[str]:
    metric_names = select_brief_metrics(rows)
    return ["r" if name in metric_names else "l" for name in get_brief_headings(rows, labels)]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    escaped = re.sub("-(?=-)", "-{}", text.translate(LATEX_ESCAPES))  # or two become one dash
    return re.sub(r"^-(?=\d)", "$-$", escaped)
