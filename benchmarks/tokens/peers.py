"""Each peer in its best setting, once its batches have been checked."""

import json
import os
import subprocess
from contextlib import closing, contextmanager
from functools import partial
from itertools import islice

from benchmarks.tokens import sides
from benchmarks.tokens.checks import check_megatron, check_windows
from benchmarks.tokens.corpus import TWO_FIELDS, Job
from benchmarks.tokens.timing import best_of, measure_of

GRAIN = {
    "no threads": {},
    "device prefetch": {"device_prefetch": True},
    "2 threads": {"threads": 2},
    "16 threads": {"threads": 16},
    "2 processes": {"workers": 2},
}
MEGATRON = {"no workers": {"workers": 0}, "2 workers": {"workers": 2}}
HUGGING_FACE = {"numpy format": {"by_hand": False}, "Arrow by hand": {"by_hand": True}}


def checked(side, job: Job, check=check_windows, **settings):
    with closing(side(job, 0, **settings)) as batches:
        # A later one too, for which buffers are used again.
        for step, batch in enumerate(islice(batches, 9)):
            if step in (0, 8):
                check(job, batch, step)
    return measure_of(side, job, **settings)


def peers(job: Job, levanter, options) -> dict:
    def best(peer, side, settings, check=check_windows):
        tried = {name: checked(side, job, check, **each) for name, each in settings.items()}
        return best_of(peer, tried, options)

    print(f"\nTrials at {job.batch_size} x {job.seq_len}, {len(job.fields)} fields")
    found = best("Grain", sides.grain_batches, GRAIN)
    if job.fields == TWO_FIELDS:
        apart = partial(check_windows, stride=job.seq_len + 1)
        found["nanoGPT loop"] = checked(sides.memmap_batches, job)
        found |= best("Megatron", sides.megatron_batches, MEGATRON, check_megatron)
        found |= best("HF datasets", sides.hugging_face_batches, HUGGING_FACE, apart)
        if levanter:
            orders = {"full shuffle": False, "block shuffle": True}
            tried = {name: partial(levanter, job, blocks) for name, blocks in orders.items()}
            found |= best_of("Levanter", tried, options)
    return found


@contextmanager
def levanter_in(python: str):
    """A function that measures Levanter in its own process, which waits idle between its turns."""
    if not os.path.exists(python):
        print(f"\nLevanter is left out: there is no {python}.")
        yield None
        return

    def measure(job: Job, blocks: bool, seed: int, seconds: float) -> float:
        asked = job.corpus.prefix, job.batch_size, job.seq_len, seed, seconds, blocks
        print(json.dumps(asked), file=process.stdin, flush=True)
        return next(float(line.split()[1]) for line in process.stdout if line.startswith("rate "))

    command = [python, "-m", "benchmarks.tokens.levanter_side"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    settings = os.environ | {"WANDB_MODE": "disabled", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with subprocess.Popen(command, text=True, env=settings, **pipes) as process:
        yield measure
