"""Relevance judgements, as TREC and BEIR write them."""

from collections import defaultdict
from pathlib import Path

from quantize_cli.data.formats.numbers import parse_number
from quantize_cli.data.formats.tables import read_table
from quantize_cli.data.sample import Context
from quantize_cli.errors import InputError

QUERY_IDS = ("queryid", "qid", "query", "topic")
DOCUMENT_IDS = ("corpusid", "docid", "docno", "documentid", "pid", "document", "doc")
GRADES = ("relevance", "relevant", "rel", "grade", "label", "score")


def read_judgements(path: Path, context: Context) -> dict[str, dict[str, float]]:
    """For each query's id, the grade of each document's id."""
    table = read_table(path, context, (*QUERY_IDS, *DOCUMENT_IDS))
    named = [table.find(names) for names in (QUERY_IDS, DOCUMENT_IDS, GRADES)]
    grades: dict[str, dict[str, float]] = defaultdict(dict)
    for row in table.rows:
        cells = row.cells[0].split() if table.width == 1 else row.cells
        if None not in named[:2]:
            cells = [cells[column] for column in named if column is not None]
        elif len(cells) == 4:  # TREC's second column is unused.
            cells = [cells[0], *cells[2:]]
        grade = parse_number(cells[2].replace(",", ".")) if len(cells) == 3 else 1
        if len(cells) not in (2, 3) or grade is None or not abs(grade) < 1e9:
            raise InputError(
                f"{path}, line {row.line}: is not a judgement. Expected a query's id, a "
                "document's id and a grade, such as: q1 d7 1."
            )
        grades[cells[0]][cells[1]] = grade
    return grades
