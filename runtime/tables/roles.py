"""Which job a table describes, and which column plays which role in it."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnx_autodiff.compiler.errors import AutodiffError, UsageError
from onnx_autodiff.compiler.messages import did_you_mean, near_names, quoted
from onnx_autodiff.runtime.tables.decimals import is_words
from onnx_autodiff.runtime.tables.source import is_empty
from onnx_autodiff.runtime.tables.synonyms import (
    SCHEMAS,
    TARGETS,
    is_index,
    is_named_like_text,
    is_verdict,
    key,
)
from onnx_autodiff.runtime.tables.table import Table

ROLES = (*dict.fromkeys(role for schema in SCHEMAS.values() for role in schema.synonyms), "target", "feature")

_ALL_ROWS_ARE_GOOD = ("embed", "completions", "chats")

# For each role, the columns that could play it.
_Candidates = dict[str, list[str]]


@dataclass(frozen=True)
class Roles:
    """`kind` is "numbers" or a key of `SCHEMAS`. `features` feed a model of numbers, in the table's order."""

    kind: str
    columns: Mapping[str, str]
    features: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


def find_roles(
    table: Table,
    given: Sequence[str],
    *,
    numbers: bool,
    kinds: Collection[str] | None = None,
    has_teacher: bool = False,
) -> Roles:
    """Return the one reading of the columns that fits `given`, the ROLE=NAME strings, and the model.

    The model takes a vector if `numbers`. Otherwise it can do the jobs in `kinds`, by default all.
    With a teacher, a table that describes no job needs no labels.
    """
    named = _named_columns(table, given)
    if numbers:
        return _number_roles(table, named, needs_target=not has_teacher)
    possible = [kind for kind in SCHEMAS if kind != "distil" and (kinds is None or kind in kinds)]
    fitting = {kind: found for kind in possible if (found := _fit(table, kind, named, possible))}
    if has_teacher and not fitting:
        possible.append("distil")
        fitting = {"distil": found} if (found := _fit(table, "distil", named, possible)) else {}
    # A job that leaves out columns which another one uses is the worse reading.
    best = {
        kind: found
        for kind, found in fitting.items()
        if not any(_columns_of(found) < _columns_of(other) for other in fitting.values())
    }
    if not best:
        _require_more_than_text(table)
        needs = "; or ".join(map(_needs, possible)) or "arrays or pictures, not a table"
        raise _unclear(table, f"This model needs {needs}.", named)
    if len(best) > 1:
        readings = "; or ".join(f"{SCHEMAS[kind].purpose}, {_flags(found)}" for kind, found in best.items())
        raise AutodiffError(f"{_has(table)} They fit more than one job. Choose: {readings}.")
    ((kind, found),) = best.items()
    columns = {role: _only(table, role, candidates) for role, candidates in found.items()}
    unused = _others(table, columns.values())
    if kind in _ALL_ROWS_ARE_GOOD and not named and (verdicts := list(filter(is_verdict, unused))):
        raise AutodiffError(
            f"{_has(table)} The job {SCHEMAS[kind].purpose} takes every row for a good example, whatever its "
            f"'{verdicts[0]}' says. Delete the bad rows and that column, or confirm with {_flags(found)}. "
            "To learn that column, give the roles text, text_pair and label or score with --column ROLE=NAME."
        )
    return Roles(kind, columns, unused=unused)


def _require_more_than_text(table: Table) -> None:
    """No choice of roles can help a table that has nothing beside its text."""
    columns = [column for column in table.columns if not is_index(column)]
    if len(columns) == 1 and is_named_like_text(columns[0]):
        raise AutodiffError(
            f"{_has(table)} It has no labels, and this model needs them. Add a column `label` or `score`, "
            "or one that you name with --column ROLE=NAME. With --teacher, text alone is enough."
        )


def _named_columns(table: Table, given: Sequence[str]) -> _Candidates:
    named: _Candidates = {}
    for option in given:
        role, _, name = (part.strip() for part in option.partition("="))
        role = role.lower().replace("-", "_")
        if not role or not name:
            raise UsageError(f"--column takes ROLE=NAME, as in --column label=team, not '{option}'.")
        if role not in ROLES:
            hint = did_you_mean(near_names(role, ROLES))
            raise UsageError(f"--column {option}: the roles are {quoted(ROLES, len(ROLES))}. {hint}".strip())
        matches = [name] if name in table.columns else [x for x in table.columns if key(x) == key(name)]
        if len(matches) != 1:
            hint = did_you_mean(matches or near_names(name, table.columns))
            raise AutodiffError(f"--column {option} names no column. {_has(table)} {hint}".strip())
        if matches[0] in named.get(role, []):
            continue
        if matches[0] in _columns_of(named):
            raise UsageError(f"--column gives two roles to the column '{matches[0]}'.")
        if role in named and role != "feature":
            raise UsageError(f"--column gives the role '{role}' to two columns.")
        named.setdefault(role, []).extend(matches)
    return named


def _called(columns: Sequence[str], names: str) -> list[str]:
    keys = set(map(key, names.split()))
    return [column for column in columns if key(column) in keys]


def _fit(table: Table, kind: str, named: _Candidates, possible: Collection[str]) -> _Candidates | None:
    """Return the candidates for the roles of one job, or None where the table does not describe it."""
    schema = SCHEMAS[kind]
    free = _others(table, _columns_of(named))
    certain = {role: named.get(role) or _called(free, role) for role in schema.synonyms}
    found = {
        role: x for role, names in schema.synonyms.items() if (x := certain[role] or _called(free, names))
    }
    if not {*named, *schema.required} <= set(found):
        return None
    # These jobs need no label, so they would also fit a table whose label has not been recognised.
    rest = [column for column in _others(table, _columns_of(found)) if not is_index(column)]
    if rest and kind in ("documents", "distil") and not named and {"classify", "regress"} & set(possible):
        return None
    if rest and kind == "embed" and not named and not certain["positive"]:
        return None
    return found


def _number_roles(table: Table, named: _Candidates, *, needs_target: bool) -> Roles:
    if "score" in named and "target" not in named:
        named = {"target" if role == "score" else role: columns for role, columns in named.items()}
    free = _others(table, _columns_of(named))
    targets = (
        [(role, named[role][0]) for role in TARGETS if role in named]
        or [(role, column) for role in TARGETS for column in _called(free, role)]
        or [(role, column) for role, names in TARGETS.items() for column in _called(free, names)]
    )
    if len(targets) > 1 or (needs_target and not targets) or not set(named) <= {*TARGETS, "feature"}:
        needs = "This model takes numbers, and needs one column as `label` (a class) or `target` (a number)."
        raise _unclear(table, needs, named)
    columns = dict(targets)
    if "feature" in named:
        features = [column for column in table.columns if column in named["feature"]]
    else:
        features = _numeric(table, [x for x in _others(table, columns.values()) if not is_index(x)])
    if not features:
        beside = f" beside {quoted(columns.values())}" if columns else ""
        raise AutodiffError(f"{_has(table)} This model takes numbers, and no column{beside} has any.")
    return Roles("numbers", columns, tuple(features), _others(table, [*columns.values(), *features]))


def _numeric(table: Table, columns: Sequence[str]) -> list[str]:
    """Leave out the columns whose first rows hold only text. Text among numbers is a bad cell instead."""
    first = next(table.rows(columns))
    filled = {column: [cell for cell in first.cells[column] if not is_empty(cell)] for column in columns}
    return [column for column, cells in filled.items() if not cells or not all(map(is_words, cells))]


def _only(table: Table, role: str, candidates: Sequence[str]) -> str:
    if len(candidates) > 1:
        raise AutodiffError(
            f"{_has(table)} Each of {quoted(candidates)} could be the `{role}`. "
            f"Choose one, as in {_flags({role: list(candidates)})}."
        )
    return candidates[0]


def _columns_of(candidates: _Candidates) -> set[str]:
    return {column for columns in candidates.values() for column in columns}


def _others(table: Table, columns: Collection[str]) -> tuple[str, ...]:
    taken = set(columns)
    return tuple(column for column in table.columns if column not in taken)


def _has(table: Table) -> str:
    return (
        f"The table {table.name} has the column{'s' * (len(table.columns) > 1)} {quoted(table.columns, 30)}."
    )


def _needs(kind: str) -> str:
    return f"{' and '.join(f'`{role}`' for role in SCHEMAS[kind].required)} {SCHEMAS[kind].purpose}"


def _flags(found: _Candidates) -> str:
    return " ".join(f"--column {shlex.quote(f'{role}={columns[0]}')}" for role, columns in found.items())


def _unclear(table: Table, needs: str, named: _Candidates) -> AutodiffError:
    so_far = f" (so far: {_flags(named)})" if named else ""
    is_sheet = any(path.suffix.lower() in (".csv", ".tsv") for path in table.files)
    header = " The first row must name the columns: delete any title or notes above it." * is_sheet
    return AutodiffError(f"{_has(table)} {needs} Say which is which with --column ROLE=NAME{so_far}.{header}")
