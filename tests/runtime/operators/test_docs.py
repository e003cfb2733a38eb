"""docs/operators.md says what the catalog does."""

from collections import defaultdict

from fusion.algebra.types import ANY, FLOATS, NUMBERS
from fusion.runtime.operators import CATALOG
from tests.support import REPOSITORY


def spelled(types):
    for name, group in (("any", ANY), ("numbers", NUMBERS), ("floats", FLOATS)):
        if set(group) <= set(types):
            return ", ".join([name, *(each for each in types if each not in group)])
    return ", ".join(types)


def table():
    rows = defaultdict(list)
    for op_type, entry in CATALOG.items():
        rows[entry.operator, spelled(entry.types), entry.limits].append(op_type)
    lines = [
        f"| {', '.join(sorted(names))} | {types} | {limits} |" for (_, types, limits), names in rows.items()
    ]
    return "\n".join(["| Operators | Types | Limits |", "|---|---|---|", *lines, ""])


def test_the_table_is_the_catalog():
    page = (REPOSITORY / "docs" / "operators.md").read_text(encoding="utf-8")
    assert f"\n\n{table()}\n" in page, f"the table should be:\n{table()}"
