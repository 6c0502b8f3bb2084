"""`jd.megatron` against megatron-core's recorded samples, and against megatron-core itself."""

import hashlib
import json
import sys

import numpy as np
import pytest

import jaxdata as jd
from tests import oracle, processes


def built(folder, case):
    prefixes = [folder / name for name in case["data"]]
    blend = list(zip(prefixes, case["weights"], strict=True)) if case["weights"] else prefixes
    options = {name: case[name] for name in ("seed", "num_samples", "split", "part")}
    columns = jd.megatron(blend, case["seq_len"], **options).read()
    assert (columns["inputs"][:, 1:] == columns["targets"][:, :-1]).all()
    assert columns["loss_mask"].all() and (columns["positions"] == np.arange(case["seq_len"])).all()
    tokens = np.column_stack([columns["inputs"], columns["targets"][:, -1]]).astype("<i8")
    sources = columns.get("source", np.zeros(len(tokens), int)).tolist()
    return len(tokens), hashlib.sha256(tokens.tobytes()).hexdigest(), sources


def test_every_recorded_order(samples):
    lines = (samples / "peer-written/megatron-order.jsonl").read_text().splitlines()
    assert len(lines) >= 30
    for case in map(json.loads, lines):
        length, digest, sources = built(samples / "peer-written", case)
        assert (length, digest, sources[:12]) == (
            case["length"],
            case["sha256"],
            case["first_sources"],
        )


MEGATRON = """
    import hashlib, json, sys, types
    import numpy as np
    from megatron.core.datasets import blended_megatron_dataset_builder as builder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    tokenizer = types.SimpleNamespace(vocab_size=65000, eod=0, pad=-1, unique_identifiers={})
    for case in json.loads(sys.argv[2]):
        config = GPTDatasetConfig(
            random_seed=case["seed"], sequence_length=case["seq_len"], split=case["split"],
            blend=([f"{sys.argv[1]}/{name}" for name in case["data"]], case["weights"]),
            tokenizer=tokenizer, reset_position_ids=False, reset_attention_mask=False,
            eod_mask_loss=False, create_attention_mask=False,
        )
        sizes = [case["num_samples"]] * 3
        parts = builder.BlendedMegatronDatasetBuilder(GPTDataset, sizes, lambda: True, config)
        part = parts.build()[["train", "valid", "test"].index(case["part"])]
        rows = [part[i] for i in range(len(part))]
        tokens = np.array([[*row["tokens"].tolist(), row["labels"][-1]] for row in rows], "<i8")
        sources = [int(row.get("dataset_id", 0)) for row in rows]
        digest = hashlib.sha256(tokens.tobytes()).hexdigest()
        print("found", json.dumps([len(rows), digest, sources]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="megatron-core is installed only on Linux")
def test_long_blends_are_megatrons_own(tmp_path):
    rng, names = np.random.default_rng(0), [f"s{k}" for k in range(40)]
    for name in names:
        documents = [rng.integers(1, 65000, n) for n in rng.integers(0, 12, rng.integers(40, 200))]
        oracle.write_shard(tmp_path / name, documents, dialect="sentences")
    plain = {"seed": 7, "seq_len": 4, "split": "7,2,1", "part": "train", "weights": None}
    cases = [
        plain | {"data": names[:1], "num_samples": 777, "part": "valid"},
        plain | {"data": names[:3], "num_samples": 9000, "weights": [1, 1e-3, 0.37]},
        plain | {"data": names, "num_samples": 6000, "weights": rng.uniform(1, 9, 40).tolist()},
        plain | {"data": names, "num_samples": None},
        plain | {"data": names[:9], "num_samples": 600},
    ]
    output = processes.run(MEGATRON, tmp_path, json.dumps(cases))
    found = [json.loads(line[6:]) for line in output.splitlines() if line.startswith("found ")]
    assert found == [list(built(tmp_path, case)) for case in cases]


def test_a_blend_longer_than_one_wave_is_the_plain_greedy_one(tmp_path):
    jd.write(tmp_path / "s", [range(500)] * 4)
    weights = np.random.default_rng(1).lognormal(0, 2, 200)
    blend = [(tmp_path / "s", weight) for weight in weights]
    rows = jd.megatron(blend, 1, seed=0, num_samples=100_000, split="1")
    shares = weights / weights.sum()
    shares, counts, expected = shares / shares.sum(), np.zeros(200), []
    for i in range(len(rows)):
        expected.append(int((shares * max(i, 1) - counts).argmax()))
        counts[expected[-1]] += 1
    assert rows.select("source").read()["source"].tolist() == expected


def test_it_resumes_and_guards_its_order(tmp_path):
    jd.write(tmp_path / "s", [range(50)] * 10)

    def loader(**options):
        rows = jd.megatron(tmp_path / "s", 4, **{"seed": 0, "num_samples": 400, **options})
        return jd.Loader(rows, 8, sharding=jd.Host())

    state = loader().state(20)
    oracle.assert_same(next(loader().iter(state=state)), loader()[20])
    with pytest.raises(jd.StateError, match="arguments of megatron"):
        loader(num_samples=401).iter(state=state)
    with pytest.raises(ValueError, match="owns its order"):
        jd.megatron(tmp_path / "s", 4, seed=0).shuffle(0)


def test_what_megatron_cannot_do_is_refused(tmp_path):
    prefix = tmp_path / "s"
    for each in prefix, tmp_path / "t":
        jd.write(each, [range(50)] * 10)
    for blend, options, error, message in [
        ({prefix: 1}, {}, ValueError, "needs num_samples"),
        ({prefix: 0}, {"num_samples": 5}, ValueError, "above 0"),
        (prefix, {"part": "test", "num_samples": 5}, jd.DataError, "has no tokens"),
        (prefix, {"part": "test", "split": "9,1"}, ValueError, "no share"),
        (prefix, {"split": "9;1"}, ValueError, "969,30,1"),
        (prefix, {"seed": 2**32}, ValueError, "at most"),
        ({prefix: 10**400}, {"num_samples": 5}, ValueError, "must be finite"),
        (prefix, {"split": [10**400]}, ValueError, "must be finite"),
        (prefix, {"num_samples": 2**47}, ValueError, "fit in memory"),
        (prefix, {"num_samples": 2**63 - 1}, ValueError, "fit in memory"),
        (tmp_path, {}, jd.DataError, "isn't one binidx shard"),
        (tmp_path / "absent", {}, FileNotFoundError, "absent"),
        ([0.7, prefix], {}, TypeError, "prefix: weight"),
    ]:
        with pytest.raises(error, match=message):
            jd.megatron(blend, 4, **{"seed": 0, **options})
