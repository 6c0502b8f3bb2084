"""On CPU, JAX uses the loader's memory as it is. What a user holds must never be written again."""

import gc

import jax
import numpy as np
import pytest

import jaxdata as jd

SEQ_LEN, SIZE = 256, 16
donate = jax.jit(lambda x: x + 0, donate_argnums=0)

HOLDS = {
    "the array": lambda array: array,
    "a numpy view": np.asarray,
    "a slice of a view": lambda array: np.asarray(array)[:, :],
    "a shard": lambda array: array.addressable_shards[0].data,
    "a view of a shard": lambda array: np.asarray(array.addressable_shards[0].data),
    "a memoryview": lambda array: memoryview(array.addressable_shards[0].data),
    "a DLPack view": lambda array: np.from_dlpack(array.addressable_shards[0].data),
    "the result of donating it": donate,
    "a put of it elsewhere": lambda array: jax.device_put(array, jax.devices()[1]),
}


def sharding_for(spec):
    mesh = jax.make_mesh((4, 2), ("data", "model"))
    return None if spec is None else jax.NamedSharding(mesh, spec)


def check_held(loader, hold):
    """Holds some batches, and lets go of the others so that buffers do go round."""
    with loader.iter() as batches:
        held = {
            step: hold(batch["inputs"]) for step, batch in batches.with_steps() if step % 3 == 0
        }
    gc.collect()
    assert len(held) == 20
    for step, each in held.items():
        found = np.asarray(each)
        expected = np.arange(SIZE * SEQ_LEN).reshape(SIZE, SEQ_LEN) + step * SIZE * SEQ_LEN
        np.testing.assert_array_equal(found, expected[: len(found), : found.shape[1]])


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("spec", [None, jax.P("data"), jax.P("data", "model"), jax.P()], ids=str)
@pytest.mark.parametrize("hold", HOLDS)
def test_what_a_user_holds_never_changes(numbered, spec, hold):
    check_held(
        jd.Loader(numbered(60 * SIZE, SEQ_LEN), SIZE, sharding=sharding_for(spec)), HOLDS[hold]
    )


@pytest.mark.parametrize("hold", [np.asarray, lambda a: a[1:].base, memoryview, jax.device_put])
def test_nor_does_a_numpy_batch(numbered, hold):
    check_held(jd.Loader(numbered(60 * SIZE, SEQ_LEN), SIZE, sharding=jd.Host()), hold)


def test_work_in_flight_sees_the_batch_that_it_was_given(numbered):
    @jax.jit
    def slow_first_token(inputs):
        delay = jax.lax.fori_loop(0, 20, lambda _, x: jax.numpy.tanh(x @ x), np.eye(128, dtype="f"))
        return inputs[(delay.sum() < 0).astype(int), 0]

    loader = jd.Loader(numbered(60 * SIZE, SEQ_LEN), SIZE)
    results = [slow_first_token(batch["inputs"]) for batch in loader]
    assert list(map(int, results)) == [step * SIZE * SEQ_LEN for step in range(60)]


def test_buffers_are_aligned_used_again_and_not_shared_between_fields(numbered):
    addresses = set()
    for step, batch in enumerate(
        jd.Loader(numbered(200 * SIZE, SEQ_LEN), SIZE, sharding=jd.Host())
    ):
        addresses |= {array.ctypes.data for array in batch.values()}
        batch["inputs"][:] = -1
        assert batch["targets"][0, 0] == step * SIZE * SEQ_LEN + 1
    assert len(addresses) <= 16
    assert all(address % 64 == 0 for address in addresses)
