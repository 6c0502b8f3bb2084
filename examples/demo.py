"""Trains a tiny byte-level model on Python's own documentation, with a stop half way.

The second half resumes from the saved state on another mesh. Run it with `make demo`.
"""

import hashlib
import json
import tempfile
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np

import jaxdata as jd

STEPS, SEQ_LEN, SHARDS = 300, 128, 4
END, VOCABULARY, CONTEXT, WIDTH = 256, 257, 3, 96


def write_shards(folder: Path) -> None:
    """A document for each topic: its UTF-8 bytes, then an end token."""
    documents = [[*topics[name].encode(), END] for name in sorted(topics)]
    for shard in range(SHARDS):
        jd.write(folder / f"topics_{shard}", documents[shard::SHARDS])


def loss_of(params, batch):
    """Predicts each byte from the three before it, without looking into another document."""
    hidden = 0
    for back in range(CONTEXT):
        earlier = jnp.roll(batch["inputs"], back, axis=1)
        hidden += params["embed"][back][earlier] * (batch["positions"] >= back)[..., None]
    log_probs = jax.nn.log_softmax(jax.nn.relu(hidden) @ params["output"])
    right = jnp.take_along_axis(log_probs, batch["targets"][..., None], axis=-1)[..., 0]
    return -(right * batch["loss_mask"]).sum() / batch["loss_mask"].sum()


@jax.jit
def train_step(params, batch):
    loss, grads = jax.value_and_grad(loss_of)(params, batch)
    return jax.tree.map(lambda param, grad: param - 2.0 * grad, params, grads), loss


def fingerprint(batch) -> str:
    data = b"".join(np.asarray(batch[name]).tobytes() for name in sorted(batch))
    return hashlib.sha256(data).hexdigest()[:12]


def make_loader(folder: Path, sharding) -> jd.Loader:
    rows = jd.load(folder).windows(SEQ_LEN)
    batch_size = 4 * jax.device_count()
    return jd.Loader(rows, batch_size, shuffle=True, seed=0, epochs=None, sharding=sharding)


def train(folder: Path, mesh_shape: dict[str, int], params, state):
    """Half of the run. Returns the parameters, the loader's state and each batch's fingerprint."""
    axes = tuple(mesh_shape)
    auto = (jax.sharding.AxisType.Auto,) * len(axes)
    mesh = jax.make_mesh(tuple(mesh_shape.values()), axes, axis_types=auto)
    params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
    loader = make_loader(folder, jax.NamedSharding(mesh, jax.P(*axes)))
    spec = loader.spec()["inputs"]
    print(
        f"\nMesh {mesh_shape}: batches of {spec.shape} sharded as {spec.sharding.spec},"
        f" {spec.sharding.shard_shape(spec.shape)} on each device"
    )
    seen = []
    with loader.iter(state=state) as batches:
        for step, batch in islice(batches.with_steps(), STEPS // 2):
            params, loss = jax.block_until_ready(train_step(params, batch))
            seen.append(fingerprint(batch))
            if step % 25 == 0 or step == STEPS - 1:
                print(f"  step {step:3}  loss {loss:.3f}  batch {seen[-1]}")
        return jax.device_get(params), batches.get_state(), seen


def main(folder: Path) -> None:
    write_shards(folder)
    documents, count = jd.load(folder), jax.device_count()
    print(f"{len(documents)} documents, {documents.num_tokens:,} tokens, {SHARDS} shards")
    print(f"{count} {jax.default_backend()} devices")

    embed = 0.3 * jax.random.normal(jax.random.key(0), (CONTEXT, VOCABULARY, WIDTH))
    params = {"embed": embed, "output": jnp.zeros((WIDTH, VOCABULARY))}
    params, state, first_half = train(folder, {"data": count}, params, state=None)

    saved = json.dumps(state)
    print(f"\nStopped at step {state['step']}. The loader's state is {len(saved)} bytes of JSON.")

    ways = 1 if count % 2 else 2
    other_mesh = {"data": count // ways, "sequence": ways}
    _, _, second_half = train(folder, other_mesh, params, json.loads(saved))

    unbroken = [fingerprint(batch) for batch in islice(make_loader(folder, jd.Host()), STEPS)]
    if first_half + second_half != unbroken:
        raise SystemExit("The resumed run's batches differ from those of an unbroken one.")
    print(f"\nAll {STEPS} batches are the same as in a run that never stopped.")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)  # Used only if there is no accelerator.
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
