"""Slow, plain versions of what jaxdata does. They share no code with it."""

import json
import re
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np

ROOT = Path(__file__).parent.parent
FIELDS = ("inputs", "targets", "segment_ids", "positions", "loss_mask")
CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7}
CODES |= {"uint16": 8, "uint32": 9, "uint64": 10}


def _specification():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/order.md").read_text(), re.S):
        exec(code, names)
    return SimpleNamespace(**names)


spec = _specification()


def write_index(prefix, lengths, dtype="uint16", boundaries=None, dialect="megatron"):
    count = len(lengths)
    pointers = np.cumsum([0, *lengths], dtype="<i8")[:-1] * np.dtype(dtype).itemsize
    boundaries = [0] if dialect == "neox-merged" else boundaries or range(count + 1)
    parts = [b"MMIDIDX\0\0", struct.pack("<QBQ", 1, CODES[dtype], count)]
    if dialect != "fairseq":
        parts.append(struct.pack("<Q", len(boundaries)))
    parts += [np.array(lengths, "<i4").tobytes(), pointers.tobytes()]
    if dialect != "fairseq":
        parts.append(np.array(boundaries, "<i8").tobytes())
    if dialect == "multimodal":
        parts.append(bytes(count))
    Path(f"{prefix}.idx").write_bytes(b"".join(parts))


def write_shard(prefix, documents, dtype="uint16", dialect="megatron"):
    """The "sentences" dialect cuts documents into sequences of 3, and gives empty ones none."""
    lengths, boundaries = [len(document) for document in documents], None
    if dialect == "sentences":
        pieces = [[min(3, n - i) for i in range(0, n, 3)] for n in lengths]
        lengths = [n for each in pieces for n in each]
        boundaries = np.cumsum([0, *map(len, pieces)]).tolist()
    write_index(prefix, lengths, dtype, boundaries, dialect)
    tokens = [token for document in documents for token in document]
    Path(f"{prefix}.bin").write_bytes(np.array(tokens, dtype).tobytes())


def counting_documents(lengths, first=1):
    """Documents in which no token comes twice."""
    edges = np.cumsum([first, *lengths]).tolist()
    return [list(range(edges[i], edges[i + 1])) for i in range(len(lengths))]


def windows(documents, seq_len, boundaries=True, tail="drop"):
    """The five fields, worked out a token at a time."""
    tokens = [token for document in documents for token in document]
    owner = [number * boundaries for number, document in enumerate(documents) for _ in document]
    columns = {name: [] for name in FIELDS}
    for start in range(0, len(tokens) - (seq_len if tail == "drop" else 1), seq_len):
        row, segment, position = [], 0, 0
        for i in range(start, min(start + seq_len, len(tokens))):
            new = i == start or owner[i] != owner[i - 1]
            segment, position = segment + new, 0 if new else position + 1
            more = i + 1 < len(tokens)
            target = tokens[i + 1] if more else 0
            row.append((tokens[i], target, segment, position, more and owner[i + 1] == owner[i]))
        row += [(0, 0, 0, 0, False)] * (seq_len - len(row))
        for name, values in zip(FIELDS, zip(*row, strict=True), strict=True):
            columns[name].append(values)
    return {
        name: np.array(rows, bool if name == "loss_mask" else np.int32).reshape(-1, seq_len)
        for name, rows in columns.items()
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(np.asarray(found[name]), expected[name], name, strict=True)


def tokens_of(dataset):
    return [tokens.tolist() for tokens in dataset.read()["tokens"]]


def ids(batch):
    """The row numbers in a batch of the `numbered` fixture."""
    inputs = np.asarray(batch["inputs"])
    return (inputs[:, 0] // inputs.shape[1]).tolist()


def all_ids(batches):
    return [ids(batch) for batch in batches]


def plain(value):
    """A row or a batch in Python's own types."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def assert_rows(found, expected):
    """Stricter than ==, to which 1, 1.0 and True are the same and NaN is not itself."""
    assert [repr(plain(row)) for row in found] == [repr(plain(row)) for row in expected]


def column(batches, name="id"):
    return [plain(batch[name]) for batch in batches]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def laid_out(documents, rows, seq_len, left=False, carry=()):
    """The fields of rows of (document, first token) pieces, worked out a token at a time."""
    columns = {name: [] for name in (*FIELDS, *carry)}
    for pieces in rows:
        cells = []
        for segment, (number, start) in enumerate(pieces, 1):
            document = documents[number]
            tokens, count = document["tokens"], len(document["tokens"])
            mask = document.get("loss_mask", [True] * count)
            for i in range(start, min(start + seq_len, count)):
                target, learned = (tokens[i + 1], mask[i + 1]) if i + 1 < count else (0, False)
                more = [np.broadcast_to(document[name], count)[i] for name in carry]
                cells.append((tokens[i], target, segment, i - start, learned, *more))
        padding = [(0,) * len(columns)] * (seq_len - len(cells))
        cells = padding + cells if left else cells + padding
        for name, values in zip(columns, zip(*cells, strict=True), strict=True):
            columns[name].append(values)
    dtypes = dict.fromkeys(FIELDS, np.int32) | {"loss_mask": bool}
    return {n: np.array(rows, dtypes.get(n)).reshape(-1, seq_len) for n, rows in columns.items()}


def stacked(rows):
    rows = list(rows)
    return {name: np.stack([row[name] for row in rows]) for name in rows[0]}
