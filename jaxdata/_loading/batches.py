"""The batches of a pass, described: their fields, their shapes and this process's share."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxdata._base.reader import Reader
from jaxdata._loading.placement import VALID, Placement, Shapes, Share, UnevenBatchError
from jaxdata._order.passes import Pass


def row_shapes(reader: Reader, last: str) -> Shapes:
    """The shape of each field in one row of a batch. For a ragged field, row 0 decides."""
    shapes = {}
    for name, field in reader.schema.items():
        shapes[name] = field.shape or ()
        if field.shape is None and len(reader):
            shapes[name] = reader.read(np.zeros(1, np.int64))[name][0].shape
    return shapes | ({VALID: ()} if last == "pad" else {})


@dataclass(frozen=True)
class Batches:
    reader: Reader
    shapes: Shapes
    order: Pass
    placement: Placement

    def from_epoch(self, first_epoch: int) -> Self:
        return replace(self, order=replace(self.order, first_epoch=first_epoch))

    def share(self, step: int) -> Share:
        order, size = self.order, self.order.batch_size(step)
        try:
            return self.placement.share(size, self.shapes)
        except UnevenBatchError as error:
            ways, by = error.args
        which, mend = f"The batch at step {step:,}", f"Make batch_size a multiple of {ways}."
        if order.ramp.size_at(step) % ways == 0:
            which = f"The last batch, at step {step:,}, is short and"
            mend = "Pass last='pad' to fill it up, or last='drop' to leave it out."
        raise ValueError(f"{which} has {size:,} rows, which {by} can't cut into {ways}. {mend}")

    def check_from(self, step: int) -> None:
        """Refuses any batch from `step` on that the placement can't share."""
        order = self.order
        firsts = [step, *(first for first, _ in order.ramp.stages), order.num_steps - 1]
        seen = set()
        for first in firsts:
            if step <= first < order.num_steps and order.batch_size(first) not in seen:
                seen.add(order.batch_size(first))
                self.share(first)

    def spec(self, step: int) -> dict[str, Any]:
        import jax

        self.share(step)
        spec = {}
        for name, row in self.shapes.items():
            shape, sharding = self.placement.layout(name, (self.order.batch_size(step), *row))
            dtype = bool if name == VALID else self.placement.dtype(self.reader.schema[name].dtype)
            spec[name] = jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        return spec
