"""`jaxdata tokenize`: the same bytes, whatever the workers and whatever befalls them."""

import json
import os
import signal
import time
from pydoc_data.topics import topics

import psutil
import pytest
import tokenizers

import jaxdata as jd
from tests import oracle, processes
from tests.front.commands import contents, run, start

TEXTS = [paragraph for text in topics.values() for paragraph in text.split("\n\n")]


@pytest.fixture
def source(tmp_path):
    return oracle.write_jsonl(tmp_path / "a.jsonl", ({"text": text} for text in TEXTS))


def command(source, out, tokenizer="bytes", workers=1):
    options = {"tokenizer": tokenizer, "out": out, "workers": workers, "shard-size": 60_000}
    return ["tokenize", source, *(f"--{name}={value}" for name, value in options.items())]


@pytest.fixture
def whole(source, tmp_path, capsys):
    """What an undisturbed job writes."""
    run(capsys, *command(source, tmp_path / "whole"))
    return contents(tmp_path / "whole")


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


@pytest.mark.filterwarnings("ignore")
def test_gpt2_on_any_number_of_workers(source, tmp_path, gpt2, capsys):
    for workers in 1, 3:
        job = start(*command(source, tmp_path / str(workers), gpt2, workers), "--json")
        output, errors = processes.finish(job)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    own = tokenizers.Tokenizer.from_file(str(gpt2))
    expected = [[*own.encode(text).ids, 50256] for text in TEXTS]
    assert oracle.tokens_of(jd.load(tmp_path / "3")) == expected
    found = json.loads(output)
    assert (found["dtype"], found["tokens"]) == ("uint16", sum(map(len, expected)))
    assert "tokens/s" in errors
    assert run(capsys, "head", tmp_path / "3", "-n", 1)[0]["text"] == TEXTS[0] + "<|endoftext|>"
    megatron = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    theirs = megatron.IndexedDataset(str(tmp_path / "3/shard_00000"))
    assert [theirs[k].tolist() for k in range(len(theirs))] == expected[: len(theirs)]


def test_the_format_of_the_input_changes_no_byte(tmp_path, whole, capsys):
    jd.Dataset.from_arrays({"text": TEXTS[:100], "n": range(100)}).save(tmp_path / "a.arrow")
    (tmp_path / "b.json").write_text(json.dumps([{"text": text} for text in TEXTS[100:]]))
    arguments = command(tmp_path / "a.arrow", tmp_path / "out")
    run(capsys, *arguments[:2], tmp_path / "b.json", *arguments[2:])
    assert contents(tmp_path / "out") == whole


@pytest.mark.parametrize(
    ("eos", "dtype"), [("none", "uint16"), (65_535, "uint16"), (65_536, "int32")]
)
def test_the_dtype_is_the_narrowest(tmp_path, capsys, eos, dtype):
    (tmp_path / "a.txt").write_text("a\n\n")
    assert (
        run(capsys, *command(tmp_path / "a.txt", tmp_path / "out"), "--eos", eos)["dtype"] == dtype
    )
    end = [] if eos == "none" else [eos]
    assert oracle.tokens_of(jd.load(tmp_path / "out")) == [[97, *end], end]


@pytest.mark.parametrize("renames", [1, 2, 3, 4, 5, 12])
def test_killed_before_any_rename_it_carries_on(source, tmp_path, whole, capsys, renames):
    before = f"""
import itertools, os
replace, count = os.replace, itertools.count(1)
os.replace = lambda *paths: os.kill(os.getpid(), 9) if next(count) == {renames} else replace(*paths)
"""
    out = tmp_path / "out"
    processes.finish(start(*command(source, out), before=before), status=-9)
    for path in out, out / "*.idx":
        with pytest.raises(jd.DataError, match="unfinished|no .idx|no files"):  # noqa: RUF043
            jd.load(path)
    done = max(renames - 2, 0) // 3
    kept = {path: path.stat().st_ino for k in range(done) for path in out.glob(f"shard_{k:05}.*")}
    assert run(capsys, *command(source, out))["shards_kept"] == done
    assert contents(out) == whole
    assert {path: path.stat().st_ino for path in kept} == kept


@pytest.mark.parametrize("victim", ["job", "worker", "ctrl-c"])
def test_no_worker_outlives_the_job(tmp_path, gpt2, capsys, victim):
    source = oracle.write_jsonl(tmp_path / "a.jsonl", ({"text": text} for text in TEXTS * 30))
    arguments = command(source, tmp_path / "out", gpt2, workers=2)
    with start(*arguments) as job:
        wait_for((tmp_path / "out/shard_00000.idx").exists)
        assert "Another job" in run(capsys, *arguments, status=1)["error"]
        children = psutil.Process(job.pid).children()
        workers = [each for each in children if "spawn_main" in " ".join(each.cmdline())]
        pid, status = (workers[0].pid, 1) if victim == "worker" else (job.pid, -9)
        os.kill(pid, signal.SIGINT if victim == "ctrl-c" else signal.SIGKILL)
        _, errors = processes.finish(job, 130 if victim == "ctrl-c" else status)
    assert "Traceback" not in errors
    assert ("same command again" in errors) == (victim == "worker")
    wait_for(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers))


def test_a_disk_that_takes_no_more(source, tmp_path, whole, capsys):
    before = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    _, errors = processes.finish(start(*command(source, tmp_path / "out"), before=before), 1)
    assert errors.startswith("jaxdata: ")
    assert list(contents(tmp_path / "out")) == ["manifest.json"]
    run(capsys, *command(source, tmp_path / "out"))
    assert contents(tmp_path / "out") == whole


def test_after_a_bad_row_or_a_lost_shard_only_the_rest_is_done(source, tmp_path, whole, capsys):
    good, arguments = source.read_text(), command(source, tmp_path / "out")
    source.write_text(good + '{"text": "\\ud800"}\n')
    assert f"line {len(TEXTS) + 1} of" in run(capsys, *arguments, status=1)["error"]
    source.write_text(good)
    found = run(capsys, *arguments)
    assert found["shards_kept"] == found["shards"] - 1 > 3
    (tmp_path / "out/shard_00002.bin").unlink()
    with pytest.raises(FileNotFoundError, match="shard_00002"):
        jd.load(tmp_path / "out")
    assert run(capsys, *arguments)["shards_kept"] == found["shards"] - 1
    assert contents(tmp_path / "out") == whole


def test_it_never_overwrites_other_data(source, tmp_path, whole, gpt2, capsys):
    good, out = source.read_text(), tmp_path / "whole"
    for text, more, message in [
        (good, ["--eos=3"], "another eos"),
        (good, [f"--tokenizer={gpt2}", "--eos=256"], "another tokenizer"),
        (good.replace("assert", "ASSERT"), [], "other text"),
        (good + '{"text": "more"}\n', [], "other text"),
        ("".join(good.splitlines(True)[:5]), [], "other text"),
    ]:
        source.write_text(text)
        assert message in run(capsys, *command(source, out), *more, status=1)["error"]
        assert contents(out) == whole
    jd.write(tmp_path / "mine/shard_00000", [[1]])
    assert "already holds" in run(capsys, *command(source, tmp_path / "mine"), status=1)["error"]
    assert oracle.tokens_of(jd.load(tmp_path / "mine")) == [[1]]


def test_a_mistaken_first_try_is_no_obstacle(source, tmp_path, whole, gpt2, capsys):
    found = run(capsys, *command(source, tmp_path / "out", gpt2), "--field=txt", status=1)
    assert "Did you mean 'text'" in found["error"]
    run(capsys, *command(source, tmp_path / "out"))
    assert contents(tmp_path / "out") == whole


def test_corpora_of_different_tokenizers_dont_join(tmp_path, gpt2, capsys):
    (tmp_path / "a.txt").write_text("one two\n")
    for out, tokenizer in {"o/a": "bytes", "o/b": gpt2, "c": "openai-community/gpt2"}.items():
        run(capsys, *command(tmp_path / "a.txt", tmp_path / out, tokenizer))
    a, b, c = (jd.load(tmp_path / each) for each in ("o/a/shard_00000", "o/b/*.idx", "c"))
    assert len(jd.concat([b, c])) == 2
    for join in (
        lambda: jd.concat([a.windows(1), c.windows(1)]),
        lambda: jd.load(tmp_path / "o/*"),
        lambda: jd.stream([tmp_path / "o/a", tmp_path / "c"]),
    ):
        with pytest.raises(jd.DataError, match="different tokenizers, 'bytes'"):
            join()


def test_on_ray_with_a_worker_killed(tmp_path, gpt2, capsys):
    source = oracle.write_jsonl(tmp_path / "a.jsonl", ({"text": text} for text in TEXTS * 4))
    # The first keeps every Ray server on loopback.
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    head = """
        import ray
        cluster = ray.init(
            "local", num_cpus=2, num_gpus=0, resources={"TPU": 0}, include_dashboard=False,
            object_store_memory=2**27, _node_ip_address="127.0.0.1",
        )
        print(cluster.address_info["gcs_address"], flush=True)
        input()
        ray.shutdown()
    """
    with processes.start(head, stdin=-1, env=os.environ | settings) as cluster:
        try:
            address = cluster.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            arguments = command(source, tmp_path / "ray", gpt2, workers=2)
            job = start(*arguments, f"--ray={address}", env=os.environ | settings)
            wait_for(lambda: (tmp_path / "ray/shard_00001.idx").exists() or job.poll() is not None)

            def busy():
                assert job.poll() is None, job.communicate()
                ours = psutil.Process(cluster.pid).children(recursive=True)
                return [each for each in ours if "_run_on_ray" in " ".join(each.cmdline())]

            wait_for(busy)[0].kill()
            processes.finish(job)
        finally:
            cluster.communicate("\n", timeout=60)
    run(capsys, *command(source, tmp_path / "here", gpt2))
    assert contents(tmp_path / "ray") == contents(tmp_path / "here")


def test_a_listing_of_the_folder_gives_each_row_once(source, tmp_path, gpt2, capsys):
    out = tmp_path / "out"
    source.write_text("".join(source.read_text().splitlines(True)[:900]))
    run(capsys, *command(source, out, gpt2))
    for each in sorted(out.iterdir()), out / "*", out / "*.idx", tmp_path / "o*/*.json":
        assert len(jd.load(each)) == 900
    for path in out.glob("shard_00001.*"):
        path.unlink()
    with pytest.raises(FileNotFoundError, match="shard_00001"):
        jd.load(out / "*")
    assert "A rerun would find" in run(capsys, *command(tmp_path / "**", out), status=2)["error"]


def test_a_rerun_mends_a_cut_shard_and_refuses_a_changed_one(source, tmp_path, whole, capsys):
    path, arguments = tmp_path / "whole/shard_00001.bin", command(source, tmp_path / "whole")
    path.write_bytes(whole[path.name][:100])
    run(capsys, *arguments)
    assert contents(tmp_path / "whole") == whole
    path.write_bytes(changed := b"\1\1" + whole[path.name][2:])
    assert "isn't what this job writes" in run(capsys, *arguments, status=1)["error"]
    assert path.read_bytes() == changed
    run(capsys, *command(source, tmp_path / "begun"), "--field=txt", status=1)
    jd.write(tmp_path / "begun/shard_00000", [[9]])
    run(capsys, *command(source, tmp_path / "begun"), status=1)
    assert (tmp_path / "begun/shard_00000.bin").read_bytes() == b"\x09\0"
