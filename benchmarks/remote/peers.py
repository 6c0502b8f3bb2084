"""The sides that run in an environment of their own. Prints its figures as JSON."""

import asyncio
import json
import os
import sys
import time
from itertools import islice

import numpy as np

ROW, BATCH_SIZE = 2049, 256


def write(tokens, folder):
    from streaming import MDSWriter

    tokens = np.asarray(np.memmap(tokens, np.uint16, "r"))
    with MDSWriter(out=folder, columns={"tokens": "bytes"}) as writer:
        for start in range(0, len(tokens) - ROW + 1, ROW - 1):
            writer.write({"tokens": tokens[start : start + ROW].tobytes()})


def _collate(samples):
    import torch

    rows = np.frombuffer(b"".join(each["tokens"] for each in samples), np.uint16).reshape(-1, ROW)
    return torch.from_numpy(rows[:, :-1].astype(np.int32)), torch.from_numpy(
        rows[:, 1:].astype(np.int32)
    )


def mosaic(url, folder, workers):
    """The seconds to the first batch, and the tokens a second in the next 60, left on the host."""
    from streaming import StreamingDataset
    from streaming.base.util import clean_stale_shared_memory
    from torch.utils.data import DataLoader

    clean_stale_shared_memory()
    began, times = time.perf_counter(), []
    dataset = StreamingDataset(remote=url, local=folder, shuffle=True, batch_size=BATCH_SIZE)
    for _ in islice(
        DataLoader(dataset, BATCH_SIZE, num_workers=int(workers), collate_fn=_collate), 61
    ):
        times.append(time.perf_counter() - began)
    return times[0], 60 * BATCH_SIZE * (ROW - 1) / (times[-1] - times[0])


def libraries(bucket, key, size):
    """The seconds, and the client's own processor seconds, for ranges fetched 64 at a time."""
    import obstore.store
    import s3fs

    endpoint, found = os.environ["AWS_ENDPOINT_URL"], {}

    async def measure():
        files = s3fs.S3FileSystem(asynchronous=True, config_kwargs={"max_pool_connections": 64})
        session = await files.set_session()
        store = obstore.store.S3Store(
            bucket, endpoint=endpoint, client_options={"allow_http": True}
        )
        gets = {
            "obstore": lambda a, b: store.get_range_async(key, start=a, end=b),
            "s3fs": lambda a, b: files._cat_file(f"{bucket}/{key}", start=a, end=b),
        }

        async def lane(get, starts, length):
            for start in starts.tolist():
                assert len(await get(start, start + length)) == length

        for length, count in (4096, 64), (4096, 2048), (2**20, 512):
            starts = np.random.default_rng(0).integers(int(size) - length, size=(64, count // 64))
            for name, get in gets.items():
                began, used = time.perf_counter(), time.process_time()
                await asyncio.gather(*(lane(get, each, length) for each in starts))
                found[f"{name}, {length:,} bytes: requests a second"] = count / (
                    time.perf_counter() - began
                )
                found[f"{name}, {length:,} bytes: processor ms each"] = (
                    (time.process_time() - used) / count * 1e3
                )
        await session.close()

    asyncio.run(measure())
    return found


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)  # MosaicML's threads wait for the rest of their epoch.
