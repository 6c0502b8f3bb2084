"""The measures of tokenizing, and their targets. Each side is a command, timed from its start."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

from benchmarks.report import show

TEXT_BYTES = 100_000_000
PEERS = {
    "the tokenizer alone": "tokenizer_alone",
    "datatrove": "datatrove",
    "HF map": "hf_map",
    "HF map, in processes": "hf_map_in_processes",
}


def _documents():
    """The sources and docs of Python and its packages, cut at paragraphs into about 4 KB each."""
    for root in dict.fromkeys(sysconfig.get_path(name) for name in ("purelib", "stdlib")):
        for path in sorted(Path(root).rglob("*")):
            if path.suffix in (".py", ".md", ".rst") and path.is_file():
                text = path.read_text("utf-8", "replace")
                # The peers would make a token of this, or leave out an empty document.
                while text.strip() and "<|endoftext|>" not in text:
                    cut = text.find("\n\n", 4000) + 1 or len(text)
                    yield text[:cut]
                    text = text[cut:]


def text_folder(folder: Path, size: int) -> Path:
    """A file for each core, which datatrove needs to use them all."""
    cores = len(os.sched_getaffinity(0))
    path = folder / f"text_{size}_in_{cores}"
    if not path.exists():
        documents, staging = _documents(), Path(tempfile.mkdtemp(dir=folder))
        for number in range(cores):
            with open(staging / f"{number}.jsonl", "w") as file:
                written = 0
                while written < size / cores:
                    written += len((text := next(documents)).encode())
                    print(json.dumps({"text": text}), file=file)
        staging.rename(path)
    return path


def _jaxdata(text: Path, tokenizer: str, out: str) -> list:
    return ["jaxdata", "tokenize", text, "--tokenizer", tokenizer, "--out", out, "--json"]


def rates(text: Path, tokenizer: str, rounds: int) -> dict:
    found, counts = defaultdict(list), {}
    for name in ["jaxdata", *PEERS] * rounds:
        with tempfile.TemporaryDirectory(dir=text.parent) as out:
            command = ["benchmarks.tokenizing.sides", PEERS.get(name), text, tokenizer, out]
            command = command if name in PEERS else _jaxdata(text, tokenizer, out)
            began = time.perf_counter()
            done = subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
            seconds, lines = time.perf_counter() - began, done.stdout.splitlines()
        counts[name] = int(lines[-1]) if name in PEERS else json.loads(lines[-1])["tokens"]
        found[name].append(TEXT_BYTES / 1e6 / (float(lines[0]) if "alone" in name else seconds))
    assert len(set(counts.values())) == 1, counts
    return found


def ceiling(text: Path) -> float:
    """The rate of the one process that reads and writes, with next to no tokenizing to do."""
    with tempfile.TemporaryDirectory(dir=text.parent) as out:
        command = [sys.executable, "-m", *_jaxdata(text, "bytes", out), "--workers=1"]
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return TEXT_BYTES / 1e6 / (time.perf_counter() - began)


def private_megabytes(text: Path, tokenizer: str) -> float:
    """The most that the job and its workers hold together."""
    with tempfile.TemporaryDirectory(dir=text.parent) as out:
        command = [sys.executable, "-m", *_jaxdata(text, tokenizer, out)]
        job, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
        while job.poll() is None:
            with suppress(psutil.Error):
                used = [each.memory_info() for each in (job, *job.children())]
                peak = max(peak, sum(each.rss - each.shared for each in used))
            time.sleep(0.1)
        assert job.returncode == 0
    return peak / 1e6


def run(options, sharding) -> list:
    options.folder.mkdir(parents=True, exist_ok=True)
    tokenizer = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    texts = {size: text_folder(options.folder, size) for size in (TEXT_BYTES // 10, TEXT_BYTES)}
    found = show(
        "Tokenizing, MB of text a second",
        rates(texts[TEXT_BYTES], tokenizer, min(options.rounds, 2)),
    )
    show("Reading and writing alone, MB a second", {"jaxdata": [ceiling(texts[TEXT_BYTES])]})
    memory = {
        f"{size // 10**6} MB": [private_megabytes(path, tokenizer)] for size, path in texts.items()
    }
    small, large = show("Tokenizing, private MB", memory).values()

    def over(peer: str) -> float:
        return found["jaxdata"] / max(found[name] for name in found if name.startswith(peer))

    return [
        ("tokenizing, % of the tokenizer alone", 100 * over("the tokenizer"), ">=", 90),
        ("tokenizing, over datatrove", over("datatrove"), ">=", 1),
        ("tokenizing, over HF map's best", over("HF map"), ">=", 1),
        ("tokenizing, % more memory for ten times the text", 100 * (large / small - 1), "<=", 10),
    ]
