"""Token shards and records to sharded `jax.Array`s, in an order that resumes on any topology."""

from jaxdata._base.errors import DataError, StateError
from jaxdata._base.tracing import Span
from jaxdata._datasets.blends import megatron
from jaxdata._datasets.combine import concat, zip
from jaxdata._datasets.dataset import Dataset
from jaxdata._datasets.load import load, stream
from jaxdata._datasets.mixing import mix
from jaxdata._datasets.stream import Stream
from jaxdata._datasets.trainers import maxtext
from jaxdata._formats.tokens.writer import write
from jaxdata._front.config import from_config
from jaxdata._front.display import things as _things  # noqa: F401  It fills in the hooks.
from jaxdata._loading.iterator import Progress
from jaxdata._loading.loader import Loader
from jaxdata._loading.placement import Host
from jaxdata._loading.strategies import BatchStrategy, FixedSize, rows_before
from jaxdata._order.blocks import Blocks
from jaxdata._storage.cache import Cache

__version__ = "0.4.0"

__all__ = [
    "BatchStrategy",
    "Blocks",
    "Cache",
    "DataError",
    "Dataset",
    "FixedSize",
    "Host",
    "Loader",
    "Progress",
    "Span",
    "StateError",
    "Stream",
    "concat",
    "from_config",
    "load",
    "maxtext",
    "megatron",
    "mix",
    "rows_before",
    "stream",
    "write",
    "zip",
]
