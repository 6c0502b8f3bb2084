"""What several readers' schemas have in common."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdata._base.reader import Field, Kind, Schema
from jaxdata._base.values import common_dtype


def joint_schema(step: str, schemas: Mapping[str, Schema | None]) -> Schema | None:
    """For the readers, by their descriptions, that a step puts together."""
    known = {name: schema for name, schema in schemas.items() if schema is not None}
    check_alike(step, known)
    return common_schema(list(known.values())) if len(known) == len(schemas) else None


def check_alike(step: str, schemas: Mapping[str, Schema]) -> None:
    """Refuses schemas that are known to differ in their fields, or in the shapes of those."""
    seen: dict[tuple[str, ...], dict[Any, str]] = {}
    for owner, schema in schemas.items():
        for path, form in _forms(schema, ()):
            if len(forms := seen.setdefault(path, {form: owner})) != len({*forms, form}):
                what = ".".join(map(str, path)) or "a row"
                found = [f"{_shown(each)} in {by}" for each, by in {**forms, form: owner}.items()]
                raise ValueError(
                    f"{step} needs the same fields, of the same shapes, in every dataset, but"
                    f" {what} has {' and '.join(found)}. Use select and one seq_len to make them"
                    " agree."
                )


def _forms(kind: Kind, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(kind, Mapping):
        yield path, frozenset(kind)
        for name, each in kind.items():
            yield from _forms(each, (*path, name))
    elif kind is not None and kind.shape is not None:
        yield path, kind.shape


def _shown(form: Any) -> str:
    return f"shape {form}" if isinstance(form, tuple) else f"the fields {sorted(form, key=str)}"


def common_schema(schemas: Sequence[Schema]) -> Schema:
    """For schemas with the same names."""
    return {name: _common([each[name] for each in schemas]) for name in schemas[0]}


def _common(kinds: Sequence[Kind]) -> Kind:
    fields = [kind for kind in kinds if isinstance(kind, Field)]
    if len(fields) == len(kinds):
        shapes = {field.shape for field in fields}
        dtype = common_dtype(field.dtype for field in fields)
        return Field(dtype, shapes.pop() if len(shapes) == 1 else None)
    schemas = [kind for kind in kinds if isinstance(kind, Mapping)]
    if len(schemas) == len(kinds) and all(set(each) == set(schemas[0]) for each in schemas):
        return common_schema(schemas)
    return None
