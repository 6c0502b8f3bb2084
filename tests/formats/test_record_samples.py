"""Record files that other projects wrote."""

import hashlib
import json

import pyarrow.parquet as pq

from tests.oracle import assert_rows, plain


def test_every_sample_gives_its_true_rows(samples, opened):
    truth = json.loads((samples / "truth.json").read_text())
    records = {name: true for name, true in truth.items() if "columns" in true}
    assert len(records) > 40
    for name, true in records.items():
        rows = plain(list(opened(samples / name)))
        assert len(rows) == true["rows"], name
        if "rows_sha256" in true:
            lines = (json.dumps(row, sort_keys=True, separators=(",", ":")) + "\n" for row in rows)
            assert hashlib.sha256("".join(lines).encode()).hexdigest() == true["rows_sha256"], name
        else:
            assert_rows(rows, pq.read_table(samples / name).to_pylist())
