"""SeaweedFS on loopback, behind a proxy that delays each request and counts what comes back."""

import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

DELAY = 0.03
KEY, SECRET = "made-up-key", "made-up-secret"


def _requests(client, server, counts) -> None:
    with suppress(OSError):
        while data := client.recv(2**16):
            if data.startswith((b"GET ", b"HEAD ")):
                with counts.get_lock():
                    counts[0] += 1
                time.sleep(DELAY)
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)


def _responses(client, server, counts) -> None:
    import fcntl

    out, into = os.pipe()
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 2**20)
    with suppress(OSError), client, server:
        while left := os.splice(server.fileno(), into, 2**20):
            with counts.get_lock():
                counts[1] += left
            while left:
                left -= os.splice(out, client.fileno(), left)
        client.shutdown(socket.SHUT_RDWR)
    os.close(out)
    os.close(into)


def _proxy(listener, port: int, counts) -> None:
    while True:
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        for end in ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for job in _requests, _responses:
            threading.Thread(target=job, args=(*ends, counts), daemon=True).start()


@contextmanager
def delayed_s3(folder: Path):
    """Gives its own URL, the proxy's, and the proxy's counts of requests and of bytes."""
    if not shutil.which("weed"):
        raise SystemExit(
            "This part needs SeaweedFS's `weed` on the PATH. conda-forge has seaweedfs."
        )
    with ExitStack() as probes:
        free = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        ports = [each.getsockname()[1] for each in free]
    names = [
        f"{part}.port{end}" for part in ("s3", "master", "volume", "filer") for end in ("", ".grpc")
    ]
    user = {
        "name": "bench",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/s3.json"]
    command += [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-volume.max=0",
        "-s3.port.iceberg=0",
    ]
    command += ["-master.volumeSizeLimitMB=1024", *map("-{}={}".format, names, ports)]
    context, direct = multiprocessing.get_context("spawn"), f"http://127.0.0.1:{ports[0]}"
    counts, listener = context.Array("q", 2), socket.create_server(("127.0.0.1", 0), backlog=512)
    proxy = context.Process(target=_proxy, args=(listener, ports[0], counts), daemon=True)
    with (
        listener,
        open(folder / "log", "w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as weed,
    ):
        try:
            proxy.start()
            for _ in range(240):
                with suppress(OSError), urllib.request.urlopen(f"{direct}/status", timeout=5):
                    break
                time.sleep(0.5)
            yield direct, f"http://127.0.0.1:{listener.getsockname()[1]}", counts
        finally:
            proxy.kill()
            weed.kill()
