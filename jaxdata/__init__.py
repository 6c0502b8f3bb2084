"""Memory-mapped token shards to sharded `jax.Array`s, in an order that resumes on any topology."""

from jaxdata._base.errors import DataError, StateError
from jaxdata._datasets.dataset import Dataset, concat
from jaxdata._datasets.load import load
from jaxdata._formats.binidx.writer import write
from jaxdata._loading.iterator import Progress
from jaxdata._loading.loader import Loader
from jaxdata._loading.placement import Host

__version__ = "0.1.0"

__all__ = [
    "DataError",
    "Dataset",
    "Host",
    "Loader",
    "Progress",
    "StateError",
    "concat",
    "load",
    "write",
]
