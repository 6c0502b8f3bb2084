"""On a GPU or a TPU, where transfers are real and outlast the call that starts them."""

import os

import pytest

from tests import processes

CODE = """
    import jax, numpy as np, jaxdata as jd
    if jax.default_backend() == "cpu":
        raise SystemExit(print("none"))
    rng = np.random.default_rng(0)
    jd.write("s", [rng.integers(50_000, size=n) for n in rng.integers(1, 3000, 20_000)])
    images = {"image": rng.integers(256, size=(20_000, 64, 64, 3), dtype=np.uint8)}
    images["half"] = rng.normal(size=(20_000, 8)).astype(jax.numpy.bfloat16)
    jd.Dataset.from_arrays(images).save("a.arrow")
    sources = [jd.load("s").windows(2048), jd.Dataset.from_arrays(images), jd.load("a.arrow")]
    rows = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("data",)), jax.P("data"))
    step = jax.jit(lambda batch: batch, donate_argnums=0)
    compared = 0
    for data in [*(each.shuffle(0) for each in sources), jd.stream("a.arrow")]:
        for sharding in None, rows:
            loader = jd.Loader(data, 256, last="pad", sharding=sharding, threads=4)
            kept = [step(batch) if k % 2 else batch for k, batch in enumerate(loader)]
            for batch, expected in zip(kept, loader.to_device(jd.Host()), strict=True):
                for name, values in expected.items():
                    assert {each.platform for each in batch[name].devices()} != {"cpu"}
                    assert np.asarray(batch[name]).tobytes() == values.tobytes(), name
                compared += 1
    print(compared)
"""


def test_batches_arrive_whole(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "JAX_PLATFORMS"}
    # Left alone, JAX asks a cloud's metadata server whether it has a TPU.
    environment.setdefault("TPU_SKIP_MDS_QUERY", "1")
    output = processes.run(CODE, cwd=tmp_path, env=environment)
    if output == "none\n":
        pytest.skip("there is no GPU or TPU")
    assert int(output) > 500
