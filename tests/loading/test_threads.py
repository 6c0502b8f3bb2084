"""Background work never outlives its iterator, blocks an exit or hides an error."""

import gc
import itertools
import os
import signal
import threading
import time
import traceback
import tracemalloc

import jax
import numpy as np
import pytest

import jaxdata as jd
from tests import oracle, processes
from tests.oracle import ids


def threads():
    return sum(thread.name.startswith("jaxdata") for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def no_earlier_threads():
    gc.collect()
    assert threads() == 0


def test_every_way_of_leaving_a_loop_ends_the_threads(numbered):
    loader = jd.Loader(numbered(400), 4, threads=3)
    for _ in loader:
        assert threads() == 3
        break
    assert threads() == 0
    with loader.iter() as batches:
        next(batches)
    assert (threads(), batches.get_state()["step"]) == (0, 1)
    with pytest.raises(ValueError, match="closed"):
        next(batches)
    batches = loader.iter(step=98)
    next(batches), next(batches)
    assert threads() == 0
    for _ in loader.iter().with_steps():
        break
    assert threads() == 0


def test_dropped_iterators_leave_no_threads_or_memory(numbered):
    loader = jd.Loader(numbered(4096, 512), 64, sharding=jd.Host())
    tracemalloc.start()
    try:
        for _ in range(200):
            next(iter(loader))
        assert tracemalloc.get_traced_memory()[0] < 1_000_000
    finally:
        tracemalloc.stop()
    assert threads() == 0


def test_batches_are_made_ahead_and_only_so_far(tmp_path):
    jd.write(tmp_path / "s", [range(401)])
    batches = jd.Loader(jd.load(tmp_path).windows(4), 2, prefetch=3, sharding=jd.Host()).iter()
    time.sleep(1)
    (tmp_path / "s.bin").rename(tmp_path / "away")
    assert [ids(next(batches)) for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(FileNotFoundError):
        next(batches)
    (tmp_path / "away").rename(tmp_path / "s.bin")
    assert oracle.all_ids(batches) == np.arange(6, 100).reshape(-1, 2).tolist()


def test_batches_are_made_ahead_again_after_a_burst_of_quick_steps(tmp_path):
    jd.write(tmp_path / "s", [range(8001)])
    batches = jd.Loader(jd.load(tmp_path).windows(4), 1, prefetch=3, sharding=jd.Host()).iter()
    assert oracle.all_ids(itertools.islice(batches, 1500)) == [[k] for k in range(1500)]
    time.sleep(0.1)
    for _ in range(8):  # As when gradients are accumulated.
        next(batches)
    time.sleep(1)
    (tmp_path / "s.bin").rename(tmp_path / "away")
    assert [ids(next(batches)) for _ in range(3)] == [[1508], [1509], [1510]]


@pytest.mark.parametrize("prefetch", [0, 8])
@pytest.mark.parametrize("fault", ["token", "index"])
def test_an_error_comes_at_its_own_step_and_is_never_skipped(tmp_path, prefetch, fault):
    tokens = np.arange(40_000).reshape(10_000, 4)
    tokens[7005, 1] = 2**40 if fault == "token" else 0
    jd.write(tmp_path / "s", tokens)
    if fault == "index":
        with open(tmp_path / "s.idx", "r+b") as file:
            file.seek(34 + 4 * 7005)
            file.write(b"\x63")
    batches = jd.Loader(jd.load(tmp_path).windows(4), 10, prefetch=prefetch, threads=4).iter()
    assert [ids(next(batches))[0] for _ in range(700)] == list(range(0, 7000, 10))
    for _ in range(2):
        with pytest.raises(jd.DataError, match="document 7,005"):
            next(batches)
        assert (threads(), batches.get_state()["step"]) == (0, 700)


BUSY = """
import os, sys, threading, jax, jaxdata as jd
sharding = jax.NamedSharding(jax.make_mesh((8,), ("data",)), jax.P("data"))
rows = jd.load(sys.argv[1]).windows(512)
loader = jd.Loader(rows, 64, epochs=None, sharding=sharding, prefetch=64, threads=4)
"""


@pytest.fixture
def shard(tmp_path):
    jd.write(tmp_path / "s", np.arange(2**20).reshape(-1, 64))
    return tmp_path / "s"


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        *[("batches = iter(loader); next(batches)", 0)] * 3,
        ("batches = iter(loader); sys.exit(3)", 3),
        ("def f():\n batches = iter(loader); next(batches); raise KeyError('mine')\nf()", 1),
        ("threading.Thread(target=lambda: [next(iter(loader)) for _ in range(30)]).start()", 0),
    ],
)
def test_a_process_ends_cleanly_beside_busy_threads(shard, ending, status):
    _, errors = processes.finish(processes.start(BUSY + ending, shard), status)
    assert errors.endswith("KeyError: 'mine'\n") if status == 1 else not errors


def test_ctrl_c_ends_a_process(shard):
    code = "for step, _ in loader.iter().with_steps():\n if step == 5: print(flush=True)"
    process = processes.start(BUSY + code, shard)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert processes.finish(process, -signal.SIGINT)[1].endswith("KeyboardInterrupt\n")


def test_an_iterator_carries_on_after_ctrl_c_at_any_moment(numbered):
    batches = jd.Loader(numbered(997), 1, epochs=None, sharding=jd.Host()).iter()
    during_waits = 0
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 4e-3, 300):
            next(batches)  # Starts the threads again: Python's Thread.start can't take a Ctrl-C.
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(200):
                    step = batches.step
                    assert ids(next(batches)) == [step % 997]
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as interrupt:
                calls = traceback.extract_tb(interrupt.__traceback__)
                if any(call.name == "take" for call in calls):  # It came during the wait.
                    assert batches.step == step
                    during_waits += 1
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert during_waits
    batches.close()
    assert threads() == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_and_spawned_children_get_the_same_rows_without_jax(shard):
    code = """
        import multiprocessing, os, sys, jaxdata as jd
        loader = jd.Loader(jd.load(sys.argv[1]).windows(64), 1, sharding=jd.Host())
        batches = iter(loader)
        next(batches)
        if child := os.fork():
            os.waitpid(child, 0)
        print(*(next(batches)["inputs"][0, 0] // 64 for _ in range(9)), flush=True)
        if child:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(loader.__getitem__, (7,))["inputs"][0, 0] // 64)
            print("jax" in sys.modules)
    """
    assert processes.run(code, shard).splitlines() == ["1 2 3 4 5 6 7 8 9"] * 2 + ["7", "False"]


def test_closing_stops_a_slow_function_between_rows():
    calls, under_way = [], threading.Event()

    def slow(row):
        if row["id"] >= 1000:
            calls.append(row["id"])
            under_way.set()
            time.sleep(0.01)
        return row

    data = jd.Dataset.from_arrays({"id": np.arange(100_000)}).map(slow)
    with jd.Loader(data, 10_000).iter():
        under_way.wait(60)
    assert 0 < len(calls) < 9000
    assert not any(thread.name == "jaxdata-prefetch" for thread in threading.enumerate())


@pytest.mark.parametrize("sharded", [False, True])
def test_the_consumer_s_own_settings_never_reach_a_batch(numbered, sharded):
    """It builds some batches itself, when it would otherwise wait."""
    mesh = jax.make_mesh((8,), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data")) if sharded else None
    loader = jd.Loader(numbered(2400).enumerate(), 8, sharding=sharding)
    with jax.set_mesh(mesh), jax.enable_x64(True), jax.transfer_guard("disallow"):
        batches = list(loader)
    kinds = {(b["index"].dtype, b["index"].sharding, b["index"].committed) for b in batches}
    assert kinds == {(np.dtype("int32"), loader[0]["index"].sharding, sharded)}
    threads = set()
    noting = numbered(2400).map(lambda row: threads.add(threading.get_ident()) or row)
    loader = jd.Loader(noting, 8)
    threads.clear()
    assert len(list(loader)) == 300 and threading.get_ident() not in threads


def test_what_a_signal_handler_raises_comes_at_once(numbered):
    def preempt(*_):
        steps.append(batches.step)
        raise TimeoutError

    loader, steps = jd.Loader(numbered(64, 4096), 32, epochs=None, sharding=jd.Host()), []
    before = signal.signal(signal.SIGALRM, preempt)
    gc.disable()  # Its callbacks swallow what is raised in them.
    try:
        for _ in range(30):
            with loader.iter() as batches, pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_REAL, 0.02)
                for _ in itertools.islice(batches, 10**5):
                    pass
            assert batches.step == steps[-1]
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, before)
