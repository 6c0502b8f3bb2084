"""What several readers' schemas have in common."""

from collections.abc import Mapping, Sequence

from jaxdata._base.reader import Field, Kind, Schema
from jaxdata._base.values import common_dtype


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
