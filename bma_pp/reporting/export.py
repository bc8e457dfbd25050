"""Tables as Markdown and LaTeX, in which every name stays text."""

import re
from typing import Any

import pandas as pd

from bma_pp.display import MISSING, format_table, numeric_columns
from bma_pp.errors import BmaError

# An underscore inside a word is no emphasis, and "<0.001" opens no tag, so both stay readable.
_MARKDOWN = re.compile(r"[\\`*\[\]|~$&@]|<(?!\d)|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")

_LATEX = str.maketrans(
    {char: "\\" + char for char in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row these would be read as arguments of the line break before it.
        "[": "{[}",
        "*": "{*}",
        "-": "-{}",
        MISSING: "--",
    }
)


def to_markdown(table: Any) -> str:
    """A table in GitHub's Markdown, rounded as in the report.

    Parameters
    ----------
    table
        A DataFrame or Series, or a result, whose ``summary()`` is taken.

    Examples
    --------
    >>> import bma_pp as bma, pandas as pd
    >>> print(bma.to_markdown(pd.Series({"a|b": 0.25}, name="probability")))
    |  | probability |
    | :--- | ---: |
    | a\\|b | 0.250 |
    """
    return markdown(*_cells(table))


def markdown(rows: list[list[str]], numeric: list[bool]) -> str:
    """A header and rows of text as Markdown, with the `numeric` columns aligned right."""
    head, *body = ([_MARKDOWN.sub(r"\\\g<0>", _line(cell)) for cell in row] for row in rows)
    rule = ["---:" if number else ":---" for number in numeric]
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, rule, *body])


def to_latex(table: Any) -> str:
    """A table as a LaTeX ``tabular`` for the ``booktabs`` package, rounded as in the report.

    Parameters
    ----------
    table
        A DataFrame or Series, or a result, whose ``summary()`` is taken.

    Examples
    --------
    >>> import bma_pp as bma, pandas as pd
    >>> print(bma.to_latex(pd.Series({"50%": 0.25}, name="probability")).splitlines()[4])
    50\\% & 0.250 \\\\
    """
    return latex(*_cells(table))


def latex(rows: list[list[str]], numeric: list[bool]) -> str:
    """A header and rows of text as LaTeX, with the `numeric` columns aligned right."""
    head, *body = (
        " & ".join(_latex(cell, number) for cell, number in zip(row, numeric, strict=True)) + r" \\"
        for row in rows
    )
    sides = "".join("r" if number else "l" for number in numeric)
    top = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*top, *body, r"\bottomrule", r"\end{tabular}"])


def _latex(cell: str, number: bool) -> str:
    text = _line(cell).translate(_LATEX)
    if number:
        text = re.sub(r"(?:^|(?<=\de))-\{\}", "$-$", text)
    # Only a run of hyphens would merge into a dash.
    return re.sub(r"-\{\}(?!-)", "-", text)


def _cells(table: Any) -> tuple[list[list[str]], list[bool]]:
    """The header and rows as text, and which columns hold numbers."""
    if isinstance(table, pd.Series):
        table = table.to_frame()
    elif not isinstance(table, pd.DataFrame):
        if not hasattr(table, "summary"):
            raise BmaError(f"A {type(table).__name__} is no table. Pass a DataFrame or a result.")
        table = table.summary()
    text = format_table(table)
    return [list(text.columns), *text.to_numpy().tolist()], numeric_columns(table)


def _line(cell: str) -> str:
    return " ".join(cell.split())
