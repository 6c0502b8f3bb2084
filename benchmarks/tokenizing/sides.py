"""The peers. Run as `python -m`, each tokenizes a folder of JSONL and prints its token count."""

import json
import os
import sys
import time
from pathlib import Path

CORES, END = len(os.sched_getaffinity(0)), "<|endoftext|>"


def tokenizer_alone(folder: str, tokenizer: str, out: str) -> int:
    """Prints its own time, which leaves out starting, reading and writing."""
    import tokenizers

    lines = (line for path in Path(folder).iterdir() for line in path.read_bytes().splitlines())
    texts, engine = (
        [json.loads(line)["text"] for line in lines],
        tokenizers.Tokenizer.from_file(tokenizer),
    )
    began, count = time.perf_counter(), len(texts)
    for start in range(0, len(texts), 1000):
        count += sum(map(len, engine.encode_batch_fast(texts[start : start + 1000])))
    print(time.perf_counter() - began)
    return count


def datatrove(folder: str, tokenizer: str, out: str) -> int:
    """A task for each file and a worker for each core. Like the others, it doesn't shuffle."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(out, tokenizer, eos_token=END, shuffle_documents=False)
    tasks = len(os.listdir(folder))
    LocalPipelineExecutor([JsonlReader(folder), writer], tasks, CORES, f"{out}/logs").run()
    return sum(path.stat().st_size for path in Path(out).glob("*.ds")) // 2


def hf_map(folder: str, tokenizer: str, out: str, processes: int | None = None) -> int:
    import datasets
    import pyarrow.compute
    import tokenizers

    engine = tokenizers.Tokenizer.from_file(tokenizer)
    end = engine.token_to_id(END)

    def encode(batch):
        return {"ids": [[*each.ids, end] for each in engine.encode_batch_fast(batch["text"])]}

    data = datasets.load_dataset("json", data_dir=folder, split="train", cache_dir=out)
    data = data.map(encode, batched=True, remove_columns=["text"], num_proc=processes)
    return pyarrow.compute.sum(pyarrow.compute.list_value_length(data.data["ids"])).as_py()


def hf_map_in_processes(*arguments: str) -> int:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return hf_map(*arguments, processes=CORES)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
