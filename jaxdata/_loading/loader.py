"""`Loader`: a dataset, an order and a placement."""

import copy
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from jaxdata._base.arguments import INT64_MAX, choice, flag, integer, seed_value
from jaxdata._base.errors import DataError
from jaxdata._datasets.dataset import Dataset
from jaxdata._loading.assembly import Assembler
from jaxdata._loading.batches import Batches, row_shapes
from jaxdata._loading.hosts import check_hosts
from jaxdata._loading.iterator import LoaderIterator
from jaxdata._loading.placement import Batch, Placement, placement_for
from jaxdata._loading.state import State, data_digests, make_state, resume_point
from jaxdata._order.passes import MOST_EPOCHS, Pass
from jaxdata._order.ramp import Ramp


class Loader:
    """Batches of a dataset as dicts of global `jax.Array`s, each a pure function of its step.

    A loader is immutable and thread-safe. Make the same one on every process: each reads only the
    rows that its own devices hold.

    Args:
        data: The dataset.
        batch_size: The rows in a batch, over all processes; or a ramp, which gives sizes by their
            first step, as in `{0: 64, 1000: 256}`.
        shuffle: Gives each epoch its own random order.
        seed: Decides those orders.
        epochs: The epochs in a pass, or None for no end. Batches run across the ends of epochs.
        last: What becomes of a short batch at the end of the pass. It is served as it is
            ("partial"), left out ("drop"), or filled with rows of zeros ("pad"). With "pad", every
            batch has the field `valid`, a bool for each row.
        sharding: A `jax.sharding.Sharding`, a `PartitionSpec` under the current mesh, a `Device`,
            or a dict of these by field. `jd.Host()` gives numpy arrays. The default is uncommitted
            arrays in one process, and rows over all devices in several.
        prefetch: The batches kept ready. With 0, `next` does the work and there are no threads.
        threads: The threads that prepare them.
    """

    def __init__(
        self,
        data: Dataset,
        batch_size: int | Mapping[int, int],
        *,
        shuffle: bool = False,
        seed: int = 0,
        epochs: int | None = 1,
        last: Literal["partial", "drop", "pad"] = "partial",
        sharding: Any = None,
        prefetch: int = 3,
        threads: int = 2,
    ) -> None:
        if not isinstance(data, Dataset):
            raise TypeError(f"Loader needs a dataset, as from jd.load, but got {data!r:.60}.")
        order = Pass(
            size=len(data),
            ramp=Ramp.of(batch_size),
            shuffle=flag("shuffle", shuffle),
            seed=seed_value(seed),
            epochs=None if epochs is None else integer("epochs", epochs, least=1),
            last=choice("last", last, "partial", "drop", "pad"),
        )
        self._prefetch = integer("prefetch", prefetch)
        self._threads = integer("threads", threads, least=1)
        self._set_up(data, order, placement_for(sharding, list(data._reader.schema)))

    def _set_up(self, data: Dataset, order: Pass, placement: Placement) -> None:
        if not len(data):
            _check_empty(data, order)
        self._data, self._order, self._passes_from_start = data, order, 0
        self._batches = Batches(
            data._reader, row_shapes(data._reader, order.last), order, placement
        )
        # A resumed run may have left a ramp's earlier stages behind, with the devices they suited.
        # Those are checked by the call that would serve them.
        self._batches.check_from(max(0, min(order.ramp.stages[-1][0], order.num_steps - 1)))
        self._digests = data_digests(data._recipe)

    def __repr__(self) -> str:
        order = self._order
        return (
            f"Loader({self._data._recipe}, batch_size={order.ramp}, shuffle={order.shuffle},"
            f" seed={order.seed}, epochs={order.epochs}, last={order.last!r})"
            + f".epoch({order.first_epoch})"
            * (order.first_epoch > 0)
        )

    def __len__(self) -> int:
        if self._order.epochs is None:
            raise TypeError("A loader with epochs=None is endless, and has no len().")
        return self._order.num_steps

    def __bool__(self) -> bool:
        return self._order.num_steps > 0

    def __getitem__(self, step: int) -> Batch:
        """The batch at a step, as quick for any step as for the first."""
        step = self._batch_step(step)
        return Assembler(self._batches, step)(step)

    def __iter__(self) -> LoaderIterator:
        return self._iterate(0, None, check=True)

    def iter(
        self, *, step: int = 0, state: Mapping[str, Any] | None = None, check: bool = True
    ) -> LoaderIterator:
        """A new pass, from a step or from a saved state. It is also a context manager.

        Raises:
            StateError: The state is from other data or another recipe. `check=False` resumes at
                its step regardless.
        """
        return self._iterate(step, state, check)

    @property
    def num_items(self) -> int | None:
        """The rows that a pass serves, without padding. None if it is endless."""
        return self._order.total_rows

    def spec(self, step: int = 0) -> dict[str, Any]:
        """A `jax.ShapeDtypeStruct`, with its sharding, for each field of a batch."""
        return self._batches.spec(self._batch_step(step))

    def state(self, step: int) -> State:
        """The state just before a step."""
        return make_state(self._order, self._digests, self._start_step(step))

    def epoch(self, epoch: int) -> "Loader":
        """A loader of exactly that epoch, counted from 0."""
        first_epoch = integer("epoch", epoch, most=MOST_EPOCHS)
        return self._with(self._data, replace(self._order, first_epoch=first_epoch, epochs=1))

    def slice(self, start: int | None, end: int | None) -> "Loader":
        """The same settings over `data[start:end]`."""
        data = self._data[start:end]
        return self._with(data, replace(self._order, size=len(data)))

    def to_device(self, sharding: Any) -> "Loader":
        """The same batches under another `sharding`."""
        placement = placement_for(sharding, list(self._data._reader.schema))
        return self._with(self._data, self._order, placement)

    def check_hosts(self) -> None:
        """Raises a `DataError` on every process if their data or recipes differ.

        This is a collective: call it on all of them.
        """
        check_hosts(self._order, self._digests)

    def _with(self, data: Dataset, order: Pass, placement: Placement | None = None) -> "Loader":
        loader = copy.copy(self)
        loader._set_up(data, order, placement or self._batches.placement)
        return loader

    def _iterate(self, step: int, state: Mapping[str, Any] | None, check: bool) -> LoaderIterator:
        batches, step = self._batches, self._start_step(step)
        if state is not None:
            if step:
                raise ValueError("Give iter a step or a state, not both: a state has its own step.")
            first_epoch, step = resume_point(state, self._order, self._digests, check)
            batches = batches.from_epoch(first_epoch)
        elif step == 0 and self._order.shuffle:
            self._passes_from_start += 1
            if self._passes_from_start == 2:
                warnings.warn(
                    "This pass repeats the order of the loader's first one. For a new order each"
                    " time, iterate over loader.epoch(e), or set epochs= and iterate once.",
                    stacklevel=3,
                )
        return LoaderIterator(batches, self._digests, step, self._prefetch, self._threads)

    def _batch_step(self, step: int) -> int:
        number = integer("step", step, least=-INT64_MAX)
        count = self._order.num_steps
        if number < 0 and self._order.epochs is None:
            raise IndexError(
                f"There is no step {number:,}: an endless pass has no end to count from."
            )
        if not -count <= number < count:
            has = f"steps 0 to {count - 1:,}" if count else "no steps"
            raise IndexError(f"There is no step {number:,}: the pass has {has}.")
        return number % count

    def _start_step(self, step: int) -> int:
        """A step, or the end of the pass."""
        return integer("step", step, most=self._order.num_steps)


def _check_empty(data: Dataset, order: Pass) -> None:
    for step in data._recipe.steps():
        if step.problem:
            raise DataError(f"The dataset has no rows. {step.problem}")
    if order.epochs is None:
        raise DataError(
            f"{data._recipe} has no rows, so epochs=None would never give a batch. Give it more"
            " data, or a larger share of a split."
        )
