"""A pass: which rows of a dataset each step holds."""

from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from jaxdata._base.arrays import Ints
from jaxdata._order.blocks import Blocks, epoch_places, epoch_rows
from jaxdata._order.permutation import Permutation, in_laps
from jaxdata._order.ramp import Ramp, Shape
from jaxdata._order.skips import Skips

# A position and an epoch number add up to no more than int64 holds.
MOST_ROWS = MOST_EPOCHS = 2**62 - 1
# An endless mixture has `MOST_ROWS`, and is still endless without its first rows.
MOST_FINITE = 2**56

SHORT_MEND = "Pass last='pad' to fill it up, or last='drop' to leave it out."


def is_endless(size: int) -> bool:
    return size > MOST_FINITE


@dataclass(frozen=True)
class Place:
    """Where a pass is, just before a step."""

    step: int
    row: int
    # The stages that the earlier steps went through, a short last batch among them.
    past: list[tuple[int, int]]
    epochs_begun: int
    # Under a batch strategy there are no stages, but a digest of where it has cut.
    cuts: str | None = None


@dataclass(frozen=True)
class Pass:
    """Epochs of `size` rows end to end, cut into batches. A *position* counts rows from its start.

    Nothing here knows of hosts or devices, which is why they can't change the order.
    """

    size: int
    ramp: Ramp
    shuffle: bool | Blocks
    seed: int
    epochs: int | None
    last: str
    first_epoch: int = 0
    skips: Skips = field(default_factory=Skips)

    def __post_init__(self) -> None:
        if self.epochs and self.size * self.epochs > MOST_ROWS:
            raise ValueError(f"{self.epochs:,} epochs are too many to count. Use epochs=None.")

    @cached_property
    def num_rows(self) -> int:
        """The rows served. An endless pass stops only at `MOST_ROWS`."""
        rows = MOST_ROWS if self.epochs is None else self.size * self.epochs
        if self.epochs is None or self.last == "drop":
            return self.ramp.rows_before(self.ramp.whole_steps(rows))
        return rows

    @property
    def total_rows(self) -> int | None:
        return None if self.epochs is None else self.rows_served(self.num_steps)

    def rows_served(self, step: int) -> int:
        """Before `step`, and not in a skipped batch."""
        return self.skips.kept_before(step, self.position)

    @cached_property
    def num_steps(self) -> int:
        return self.ramp.whole_steps(self.num_rows - 1) + 1 if self.num_rows else 0

    def position(self, step: int) -> int:
        """The rows in the steps before `step`."""
        return min(self.ramp.rows_before(step), self.num_rows)

    def count(self, step: int) -> int:
        """The rows of the dataset in a step's batch."""
        return self.position(step + 1) - self.position(step)

    def shape(self, step: int, count: int | None = None) -> Shape:
        """The leading axes of a step's batch, or of one of `count` rows, padding included."""
        full, count = self.ramp.shape_at(step), self.count(step) if count is None else count
        if self.last == "pad":
            return full
        first, over = divmod(count, prod(full[1:]))
        if over:
            raise ValueError(
                f"The last batch, at step {step:,}, is short, and its {count:,} rows don't make a"
                f" shape like {full}. {SHORT_MEND}"
            )
        return first, *full[1:]

    def place(self, step: int) -> Place:
        row, past = self.position(step), self.ramp.past(step, self.count(max(step - 1, 0)))
        return Place(step, row, past, -(-row // max(self.size, 1)))

    def rows_at(self, positions: Ints) -> tuple[Ints, Ints]:
        """The row of the dataset at each position, and its epoch."""
        laps, rows = divmod(positions, self.size)
        epochs = laps + self.first_epoch
        if isinstance(self.shuffle, Blocks):
            rows = epoch_rows(self.shuffle, self.size, self.seed, epochs, rows)
        elif self.shuffle:
            rows = Permutation(self.size, "loader", self.seed)(rows, epochs)
        return rows, epochs

    def places_of(self, rows: Ints, stop: int) -> list[tuple[int, int]]:
        """The inverse of `rows_at`: the steps before `stop` that serve these, and their slots."""
        end = self.position(stop)
        laps, places = in_laps(rows, -(-end // max(self.size, 1)))
        epochs = laps + self.first_epoch
        if isinstance(self.shuffle, Blocks):
            places = epoch_places(self.shuffle, self.size, self.seed, epochs, places)
        elif self.shuffle:
            places = Permutation(self.size, "loader", self.seed)(places, epochs, inverse=True)
        found = []
        for position in sorted((laps * self.size + places).tolist()):
            step = self.ramp.whole_steps(position)
            if position < end and self.skips.first_kept(step) == step:
                found.append((step, position - self.ramp.rows_before(step)))
        return found

    def steps_around(self, steps: range, group: int) -> range:
        """The steps that begin in the same groups as these, if epochs are cut into such groups."""
        edges = []
        for step, after in (steps.start, 0), (steps.stop - 1, 1):
            lap, row = divmod(self.position(step), self.size)
            position = lap * self.size + min((row // group + after) * group, self.size)
            edges.append(self.ramp.whole_steps(position - 1) + 1 if position else 0)
        return range(edges[0], min(edges[1], self.num_steps))

    def epoch_after(self, place: Place) -> int:
        """The first epoch of the next pass, if this one stops here."""
        return self.first_epoch + (self.epochs or max(1, place.epochs_begun))
