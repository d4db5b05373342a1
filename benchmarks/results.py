"""The data file: for each table's title, its rows and the runs that measured them. It needs no GPU."""

import json
import re
import sys
from pathlib import Path

PATH = Path(__file__).parent / "results.json"


def markdown(rows):
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def name_of(row):
    return next(iter(row.values()))


def load(path=PATH):
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def write(tables, path):
    """A run or a row to a line. The file is replaced at once, so that it is never half written."""

    def text(title, table):
        runs = ",\n".join(f'    "{key}": {json.dumps(run)}' for key, run in table["runs"].items())
        rows = ",\n".join(f"    {json.dumps(row)}" for row in table["rows"])
        return f'{json.dumps(title)}: {{\n  "runs": {{\n{runs}\n  }},\n  "rows": [\n{rows}\n  ]\n}}'

    draft = path.with_suffix(".partial")
    draft.write_text("{\n" + ",\n".join(text(*item) for item in tables.items()) + "\n}\n", "utf-8")
    draft.replace(path)


def _numbers(row):
    """The cells of a printed row, with figures as numbers. A percent sign moves to the column's name."""
    for column, cell in row.items():
        if figure := re.fullmatch(r"(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:e[-+]\d+)?)(%?)", str(cell)):
            yield column + ", %" * bool(figure[2]), json.loads(figure[1])
        elif cell != "":
            yield column, str(cell)


def save(path, title, rows, run, whole=True):
    """Replace a table or, unless `whole`, its rows of the same names. No row mixes figures of two runs."""
    tables = load(path)
    old = tables.get(title, {"runs": {}, "rows": []})
    key = "1" if whole else str(max(map(int, old["runs"]), default=0) + 1)
    rows = [dict(_numbers(row), run=key) for row in rows]
    replaced = [row for row in old["rows"] if whole or name_of(row) in map(name_of, rows)]
    if lost := set().union(*replaced) - set().union(*rows):
        print(f"{title}: not measured, so dropped from the new rows: {sorted(lost)}", file=sys.stderr)
    if not whole:
        rows = list({name_of(row): row for row in old["rows"] + rows}.values())
    runs = old["runs"] | {key: run}
    tables[title] = {"runs": {row["run"]: runs[row["run"]] for row in rows}, "rows": rows}
    write(tables, path)
