"""What notebooks show, as a real browser reads it, and batches as text."""

import shutil

import jax
import numpy as np
import pytest

import jaxdata as jd
from tests import oracle

HOST = jd.Host()
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
MARKUP = "\"'><img src=x onerror=window.ran=1><script>window.ran=1<\\/script>&amp;"


@pytest.fixture(scope="module")
def page():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on the PATH")
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=quiet)
        yield browser.new_page(viewport={"width": 700, "height": 600})
        browser.close()


def show(page, thing, style=""):
    page.set_content(f'<!doctype html><body style="{style}">{thing._repr_html_()}</body>')
    return page.inner_text("body")


def chats(*pairs):
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    return jd.Dataset.from_rows(rows).chat("bytes", template=TEMPLATE)


def test_markup_in_the_data_stays_text(page, tmp_path):
    name = MARKUP.replace("/", "")
    path = oracle.write_jsonl(tmp_path / f"{name}.jsonl", [{"text": MARKUP, name: 1}] * 9)
    sources = dict.fromkeys([name, "b"], jd.load(path).tokenize("bytes").pack(80, carry=name))
    mixture = jd.mix(sources, {name: 9, "b": 1}, seed=0)
    loader, records = jd.Loader(mixture, 8), jd.Loader(jd.load(path), 2)
    with pytest.warns(UserWarning):
        plan = loader.plan(50)
    failing = jd.load(path).map(lambda row: int(row["text"]))
    for thing in jd.load(path), mixture, loader, plan, loader.trace(0), records.trace(0), failing:
        assert "<img src=x onerror" in show(page, thing)
        assert page.locator("img, script, [onerror]").count() == 0
        assert page.evaluate("window.ran") is None
    assert MARKUP in show(page, loader.trace(0)) and MARKUP in show(page, jd.load(path))
    page.set_content(MARKUP)  # As markup, it would have run.
    page.wait_for_function("window.ran == 1")


@pytest.mark.parametrize(("ink", "paper"), [("#000", "#fff"), ("#ddd", "#111")])
def test_documents_have_colours_and_masked_tokens_are_dimmed(page, ink, paper):
    trace = jd.Loader(chats(("Q1", "first"), ("Q2", "second")).pack(64), 1).trace(0)
    show(page, trace, f"color:{ink};background:{paper}")
    read = """e => {
        const [own, parent, body] = [e, e.parentNode, document.body].map(x => getComputedStyle(x))
        return [+own.opacity, parent.backgroundColor, own.color == body.color]
    }"""
    prompt, first, second = (page.get_by_text(t).evaluate(read) for t in ("Q1", "first", "second"))
    assert prompt[0] < 0.5 and first[0] == second[0] == 1
    assert prompt[1] == first[1] != second[1]
    assert first[2] and float(first[1].split(",")[3].rstrip(")")) < 0.3


def test_a_loader_shows_which_device_holds_which_rows(page, numbered):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[::-1]).reshape(4, 2), ("data", "model"))
    text = show(page, jd.Loader(numbered(64), 16, sharding=jax.NamedSharding(mesh, jax.P("data"))))
    assert "Loader of 4 steps" in text
    for k in range(4):
        assert f"{4 * k}:{4 * k + 4} cpu:{7 - 2 * k}, cpu:{6 - 2 * k} 0" in " ".join(text.split())
    assert "holds 4 of the rows, from row 12 on" in show(
        page, jd.Loader(numbered(64), 16, sharding=jd.Host(3, 4))
    )


def test_plots(page, corpus):
    documents = corpus([[1] * 4] * 30 + [[1] * 64] * 10)
    heights = "rects => rects.map(each => each.getBBox().height)"
    assert "median 4" in show(page, documents)
    assert page.locator("svg > rect").evaluate_all(heights) == [96, 32]
    assert "Fill of a row: 29.69% on average" in show(page, documents.pad(64))
    sources = dict.fromkeys("ab", documents.windows(4))
    show(page, jd.mix(sources, {"a": 1}, after_rows={3000: {"a": 1, "b": 3}}, seed=0))
    inside = "e => [[100, 20], [500, 20], [500, 100]].map(p => e.isPointInFill(new DOMPoint(...p)))"
    assert page.locator("polygon").first.evaluate(inside) == [True, False, True]


def test_huge_and_odd_things_stay_small(page, tmp_path):
    jd.write(tmp_path / "s", [np.arange(300_000) % 256] + [[1]] * 5000)
    rows = jd.load(tmp_path).windows(65_536, tail="pad")
    names = [f"{'long' * 50}{k}" for k in range(200)]
    mixture = jd.mix(dict.fromkeys(names, rows), dict.fromkeys(names, 1), seed=0)
    wide = jd.Dataset.from_rows([dict.fromkeys(map(str, range(500)), "x" * 10**4)] * 9)
    loader = jd.Loader(mixture, 64, sharding=HOST)
    things = [jd.load(tmp_path), mixture, wide, rows[:0], loader, loader.plan(10), loader.trace(3)]
    things += [jd.Loader(wide, 8).trace(0), jd.Loader(rows[:0], 1), jd.Loader(rows, 5).trace(0)]
    for thing in *things, jd.Loader(jd.stream(tmp_path).windows(4), 2):
        assert len(thing._repr_html_()) < 60_000 and len(repr(thing)) < 60_000
        assert "Error" not in show(page, thing)
        assert page.evaluate("document.documentElement.scrollWidth") <= 700


def test_a_batch_as_text():
    data = chats(("Hi\x1b[2J", "one\ntwo"), ("?", "!")).pack(80)
    assert str(jd.Loader(data, 2, last="pad").trace(0).show()).splitlines() == [
        "step 0, row 0",
        "  in memory, document 0, tokens 0:32",
        "  │ ⟦[user]Hi\\x1b[2J<eos>[assistant]⟧one",
        "  │ two<eos>",
        "  in memory, document 1, tokens 0:21",
        "  │ ⟦[user]?<eos>[assistant]⟧!<eos>",
        "step 0, row 1: padding",
    ]
    with pytest.raises(IndexError, match="rows 0 to 0"):
        jd.Loader(data, 1).trace(0).show(rows=[1])


def texts(data, *arguments):
    lines = str(jd.Loader(data, 1, sharding=HOST).trace(0).show(*arguments)).splitlines()
    return [line[4:] for line in lines if line.startswith("  │")]


def test_text_lines_up_with_its_spans_whatever_follows_the_rows(corpus):
    documents = corpus([b"abc", b"de", b"fghi"])
    assert texts(documents.windows(6)) == ["97 98 99", "100 101", "102"]
    assert texts(documents.windows(7, boundaries=False), "bytes") == ["abc", "de", "fg"]
    assert texts(documents.pack(12).select("inputs"), "bytes") == ["abc", "de", "fghi"]
    assert texts(documents.pack(12).map(jd.maxtext), "bytes") == ["abc", "de", "fghi"]
    for fields in ["inputs"], ["inputs", "segment_ids"]:
        assert texts(documents.pad(8, side="left").select(*fields), "bytes") == ["abc"]
    pair = jd.zip({"a": documents.windows(8), "b": documents[2:].pad(8)})
    assert texts(pair, "bytes") == ["abc", "de", "fgh", "fghi"]
    masked = jd.Dataset.from_rows([{"tokens": [1, 2, 3], "loss_mask": [0, 0, 0]}] * 2)
    assert texts(masked.windows(4)) == ["⟦1 2 3⟧", "⟦1⟧"]
    both = jd.concat([documents.pad(8), documents.pad(8, side="left")]).select("inputs")
    assert texts(both, "bytes") == texts(both[3:], "bytes") == ["abc"]
    words = jd.Dataset.from_rows([{"text": "a"}])
    sides = {"x": words.tokenize("bytes"), "y": words.tokenize(lambda text: [98], eos=None)}
    assert texts(jd.zip({name: each.pad(2) for name, each in sides.items()})) == ["97 256", "⟦98⟧"]
    cropped = documents.windows(8).map(lambda row: {"inputs": row["inputs"][2:6]})
    assert texts(cropped, "bytes") == ["cdef"]
    assert texts(documents.pack(12).select("targets"))[0].startswith("targets: [98, 99, 0, 101")
