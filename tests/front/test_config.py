"""`from_config` builds the loader that the same calls would."""

import json

import pytest

import jaxdata as jd
from tests import oracle
from tests.oracle import column, plain

DATA = {
    "train": ["shards/a_*", "shards/b"],
    "split": {"shares": [8, 2], "seed": 1},
    "windows": {"seq_len": 4, "tail": "pad"},
    "select": ["inputs"],
    "batch_size": {"0": 2, "3": 4},
    "shuffle": True,
    "seed": 10,
    "epochs": None,
}
FILES = {
    "run.toml": """
        [model]
        depth = 3
        [data]
        train = ["shards/a_*", "shards/b"]
        split = { shares = [8, 2], seed = 1 }
        windows = { seq_len = 4, tail = "pad" }
        select = "inputs"
        batch_size = { 0 = 2, 3 = 4 }
        shuffle = true
        seed = 10
        epochs = inf
    """,
    "run.YML": """
        model: !Transformer {depth: 3}
        defaults: &defaults {shuffle: yes, seed: 3}
        data:
          <<: *defaults
          train: [shards/a_*, shards/b]
          split: {shares: [8, 2], seed: 1}
          windows: {seq_len: 4, tail: pad}
          select: [inputs]
          batch_size: {0: 2, 3: 4}
          seed: 010
          epochs:
    """,
    "run.json": json.dumps({"model": {"depth": 3}, "data": DATA}),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", FILES)
def test_each_format_with_paths_from_the_file(tmp_path, name, encoding):
    folder = tmp_path / "run[1]"
    prefixes = [folder / "shards" / each for each in ("a_2", "a_10", "b")]
    for k, prefix in enumerate(prefixes):
        jd.write(prefix, oracle.counting_documents([5, 9, 3], first=100 * k))
    (folder / name).write_bytes(FILES[name].replace("\n", "\r\n").encode(encoding))
    rows = jd.load(prefixes).split([8, 2], seed=1)[0].windows(4, tail="pad").select("inputs")
    expected = jd.Loader(rows, {0: 2, 3: 4}, shuffle=True, seed=10, epochs=None)
    loader = jd.from_config(folder / name)
    assert (plain(loader[40]), loader.state(40)) == (plain(expected[40]), expected.state(40))


def test_a_dict_with_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    oracle.write_jsonl("rows.log", ({"n": k, "s": "x"} for k in range(10)))
    data = {"train": "rows.log", "format": "jsonl", "rename": {"n": "id"}, "drop": "s"}
    data |= {"split": {"shares": 0.6, "part": 1}, "batch_size": 100}
    loader = jd.from_config({"data": data}, batch_size=4, sharding=jd.Host(1, 2))
    assert plain(list(loader)) == [{"id": [8, 9]}]


def test_the_cache_is_relative_to_the_file_too(tmp_path):
    (tmp_path / "a.txt").write_text("x\n", "utf-16")
    (tmp_path / "c.yaml").write_text("data: {train: a.txt, batch_size: 1, cache: {dir: here}}")
    assert column(jd.from_config(tmp_path / "c.yaml"), "text") == [["x"]]
    assert len(list(tmp_path.glob("here/*.jaxdata"))) == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "data: {train: s, batchsize: 1}", "'batchsize'. Did you mean 'batch_size'"),
        ("c.yaml", "data: {train: s, batch_size: 1, windows: {len: 1}}", "mean 'seq_len'"),
        ("c.yaml", "data: {train: s, batch_size: 1, shuffle: 'no'}", "shuffle must be True or"),
        ("c.yaml", "data: {train: s, batch_size: 1, seed: 1, seed: 2}", "'seed' comes twice"),
        ("c.yaml", "data: {train: s, batch_size: !!python/name:os.getpid }", "must be an integer"),
        ("c.yaml", "data: {train: 5, batch_size: 1}", "data.train must be a path"),
        ("c.yaml", "data: {train: t, batch_size: 1}", "There is no .*t.idx"),
        ("c.yaml", "data: {train: s}", "data.batch_size is missing"),
        ("c.yaml", "data: [", "line 1"),
        ("c.yaml", "", "no section `data`"),
        ("c.json", '{"data": {}, "data": {}}', "'data' comes twice"),
        ("c.json", "[" * 10**5, "nested too deeply"),
        ("c.toml", "[data]\ntrain = s", "line 2, column 9"),
        ("c.ini", "", r"\.toml, \.yaml"),
    ],
    ids=range(14),
)
def test_mistakes_name_the_file(tmp_path, name, text, message):
    jd.write(tmp_path / "s", [[1, 2]])
    (tmp_path / name).write_text(text)
    with pytest.raises((ValueError, TypeError), match=f"(?s){name}.*{message}"):
        jd.from_config(tmp_path / name)
