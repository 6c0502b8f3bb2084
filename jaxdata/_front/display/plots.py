"""Small SVG plots, whose size doesn't depend on the data's."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from markupsafe import Markup

from jaxdata._base.arrays import Array
from jaxdata._front.display.markup import clipped, colour, note, tag

_LEFT, _TOP, _WIDTH, _HEIGHT = 44, 8, 480, 96
_MOST_SOURCES = 8


def histogram(title: str, values: Array, edges: Array, ticks: Mapping[float, str]) -> Markup:
    """`ticks` are labels by their place along the axis, from 0 to 1."""
    shares = np.histogram(values, edges)[0] / len(values)
    step, heights = _WIDTH / len(shares), _HEIGHT * shares / shares.max()
    bars = [
        _block(k * step, step - 1, 0, max(height, 1), colour(0, 0.85))
        for k, height in enumerate(heights)
        if height
    ]
    return _plot(title, bars, ticks, f"{shares.max():.0%}")


def lengths(values: Array, sampled: bool) -> Markup:
    """In powers of two, with four bars to each."""
    powers = np.log2(np.maximum(values, 1))
    low, high = int(powers.min()), int(powers.max()) + 1
    marks = range(low, high + 1, -(-(high - low) // 8))
    ticks = {(power - low) / (high - low): f"{2**power:,}" for power in marks}
    title = f"Tokens in a document{_sample(values, sampled)}: median {np.median(values):,.0f}"
    return histogram(title, powers, np.linspace(low, high, 4 * (high - low) + 1), ticks)


def fill(shares: Array, sampled: bool) -> Markup:
    title = f"Fill of a row{_sample(shares, sampled)}: {shares.mean():.2%} on average"
    ticks = {k / 4: f"{k / 4:.0%}" for k in range(5)}
    return histogram(title, shares, np.linspace(0, 1, 41), ticks)


def _sample(values: Array, sampled: bool) -> str:
    return f", in a sample of {len(values):,}" * sampled


def shares(unit: str, names: Sequence[str], history: Mapping[int, Sequence[int]]) -> Markup:
    """`history` has, for some rising rows or steps, the rows of each source before them."""
    if len(history) < 2 or len(names) < 2:
        return Markup()
    counts, end = np.diff(list(history.values()), axis=0).astype(float), max(history)
    kept = np.sort((-counts.sum(axis=0)).argsort(kind="stable")[:_MOST_SOURCES])
    labels = [clipped(names[k], 40) for k in kept] + ["others"] * (len(kept) < len(names))
    fills = [colour(k, 0.85) for k in range(len(kept))] + ["rgba(128,128,128,.6)"]
    totals = counts.sum(axis=1, keepdims=True)
    tops = _HEIGHT * np.hstack([counts[:, kept].cumsum(axis=1), totals]) / np.maximum(totals, 1)
    xs = [_LEFT + _WIDTH * mark / end for mark in history]
    areas = []
    for heights, paint in zip(pairwise([0 * tops[:, 0], *tops.T]), fills, strict=True):
        lower, upper = (
            [
                f"{x:.0f},{_TOP + _HEIGHT - y:.0f}"
                for ends, y in zip(pairwise(xs), ys, strict=True)
                for x in ends
            ]
            for ys in heights
        )
        areas.append(tag("polygon", points=" ".join(upper + lower[::-1]), fill=paint))
    ticks = {
        k / 4: f"{round(end * k / 4):,}" for k in range(0, 5, 1 if end % 4 == 0 or end > 99 else 4)
    }
    keys = (
        tag("span", tag("span", "■ ", style=f"color:{paint}"), label, style="margin-right:14px")
        for label, paint in zip(labels, fills, strict=False)
    )
    return _plot(f"Share of each source, by {unit}", areas, ticks, "100%") + tag("div", *keys)


def _block(x: float, width: float, bottom: float, height: float, paint: str) -> Markup:
    box = {"x": _LEFT + x, "y": _TOP + _HEIGHT - bottom - height, "width": width, "height": height}
    return tag("rect", fill=paint, **{name: f"{value:.1f}" for name, value in box.items()})


def _plot(title: str, shapes: Sequence[Markup], ticks: Mapping[float, str], top: str) -> Markup:
    base = _TOP + _HEIGHT
    labels = [
        tag("text", text, x=round(_LEFT + place * _WIDTH), y=base + 15, text_anchor="middle")
        for place, text in ticks.items()
    ]
    for y, text in (_TOP + 8, top), (base, "0"):
        labels.append(tag("text", text, x=_LEFT - 6, y=y, text_anchor="end"))
    axis = tag("rect", x=_LEFT, y=base, width=_WIDTH, height=1)
    ink = tag("g", axis, *labels, fill="currentColor", font_size=11, opacity=0.75)
    box = f"0 0 {_LEFT + _WIDTH + 52} {base + 22}"
    style = f"display:block;width:{_LEFT + _WIDTH + 52}px;max-width:100%"
    return note(title) + tag(
        "svg", *shapes, ink, viewBox=box, style=style, role="img", aria_label=title
    )
