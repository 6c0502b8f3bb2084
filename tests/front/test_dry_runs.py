"""`plan`, `show`, `find` and `bench`."""

import json

import pytest

import jaxdata as jd
from tests import oracle, processes
from tests.front.commands import run, start

TEXTS = [f"Text {k}: {'é' * (k % 7)}" for k in range(200)]


@pytest.fixture
def config(tmp_path, capsys):
    text = oracle.write_jsonl(tmp_path / "t.jsonl", [{"text": each} for each in TEXTS])
    run(capsys, "tokenize", text, "--tokenizer", "bytes", "--out", tmp_path / "c", "--workers", 1)
    data = {"train": "c", "pack": 64, "batch_size": 8, "shuffle": True, "epochs": 2, "last": "drop"}
    (tmp_path / "run.json").write_text(json.dumps({"data": data}))
    return tmp_path / "run.json"


def test_show_and_find_agree_with_the_text(config, capsys):
    rows = run(capsys, "show", config, "--step", 3)
    assert [row["row"] for row in rows] == list(range(8))
    for passage in rows[5]["passages"]:
        (span,) = passage["spans"]
        assert passage["runs"] == [{"text": TEXTS[span["document"]] + "<eos>", "masked": False}]
        places = run(capsys, "find", config, span["path"], span["document"])
        assert {"step": 3, "row": 5} in places and len(places) <= 2
    assert run(capsys, "show", config, "--step", 3, "--rows", 5) == rows[5:6]


def test_the_tokenizer_comes_from_the_bucket_too(tmp_path, bucket, gpt2, capsys):
    text = oracle.write_jsonl(tmp_path / "t.jsonl", [{"text": "Hello, world"}])
    run(capsys, "tokenize", text, "--tokenizer", gpt2, "--out", tmp_path / "c", "--workers", 1)
    bucket.upload(tmp_path / "c")
    url = f"s3://{bucket.name}"
    loader = jd.Loader(jd.load(url, storage_options=bucket.options).pad(8), 1, sharding=jd.Host())
    assert "│ Hello, world<|endoftext|>" in str((trace := loader.trace(0)).show())
    assert loader.find(trace[0][0].path, 0) == loader.find("shard_00000", 0) == [(0, 0)]


def test_plan_and_bench_count_what_iterating_does(config, capsys):
    batches = list(jd.from_config(config, sharding=jd.Host()))
    plan = run(capsys, "plan", config, "--hosts", 4)
    assert plan["steps"] == len(batches) and plan["sources"][0]["share"] == 1
    assert plan["tokens"] == sum((batch["segment_ids"] > 0).sum() for batch in batches)
    assert 4 * plan["bytes_per_host"] == sum(v.nbytes for b in batches for v in b.values())
    bench = run(capsys, "bench", config, "--step", 2, "--seconds", 100)
    assert (bench["steps"], bench["devices"]) == (len(batches) - 2, "8 x cpu")
    assert bench["tokens_a_second"] == pytest.approx(64 * bench["rows_a_second"], abs=64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "--step", 99], "the pass has steps 0 to"),
        (["show", "--step", 0, "--rows", 8], "rows 0 to 7"),
        (["find", "shard_00000", 200], "documents 0 to 199"),
        (["find", "other", 0], "Its files are"),
        (["plan", "--steps", 99], "at most"),
        (["plan", "--hosts", 3], "multiple of 3"),
        (["bench", "--step", 99], "the pass has steps 0 to"),
    ],
)
def test_a_bad_argument_gets_its_range(config, capsys, arguments, message):
    assert message in run(capsys, arguments[0], config, *arguments[1:], status=2)["error"]


def test_only_bench_needs_jax(config):
    for command, *rest in ["plan"], ["show", "--step", 0], ["find", "shard_00000", 0]:
        process = start(command, config, *rest, before="import sys; sys.modules['jax'] = None")
        assert "step" in processes.finish(process)[0]
