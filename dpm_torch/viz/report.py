"""`report.html`: one page, without scripts or links, whose size does not grow with the number of photos."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import NamedTuple

from PIL import Image

from dpm_torch.data.writers import Detections
from dpm_torch.models.dpm import DPM
from dpm_torch.viz.detections import draw_detections
from dpm_torch.viz.filters import draw_class

THUMBNAIL_SIDE = 220

_MOST_CLASSES = 100
_PICTURES = 160  # in each of the three galleries, shared among the classes
_IN_A_ROW = 2, 16  # the least and the most of a class
_FILTER_SIDE = 480

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { max-width: 1300px; margin: 2em auto; padding: 0 1em; overflow-wrap: anywhere }
h3 { margin: 1em 0 .4em } h2 { border-bottom: 1px solid #8886; margin-top: 1.6em }
nav a { margin-right: 1em } pre { overflow-x: auto } summary { cursor: pointer }
dl, .gallery { display: flex; flex-wrap: wrap; gap: 10px }
dl div { border: 1px solid #8886; border-radius: 6px; padding: .5em 1em } dd { margin: 0; font-size: 1.6em }
figure { margin: 0; width: 150px } figure img { width: 150px; height: 130px; object-fit: contain; background: #8882 }
figcaption { font-size: 12px } img { max-width: 100% }
"""


class Findings(NamedTuple):
    """Results to review. A photo's `found` may also have `wrong` (N,), where the truth is known."""

    title: str
    classes: Sequence[str]
    photos: Sequence[Detections]


def report(title: str, metrics: Mapping[str, float], tables: Sequence[str], findings: Findings | None, dpm: DPM) -> str:
    """The page. Names are the user's, and are escaped."""
    headline = {name: value for name, value in metrics.items() if "/" not in name and "_at_" not in name}
    cards = "".join(f"<div><dt>{escape(name)}</dt><dd>{100 * own:.1f}%</dd></div>" for name, own in headline.items())
    body = [f"<h1>{escape(title)}</h1><dl>{cards}</dl>"]
    if tables:
        body.append(f"<details><summary>All figures</summary><pre>{escape(chr(10).join(tables))}</pre></details>")
    results = _by_class(findings) if findings else {}
    shown = {label: name for label, name in enumerate(dpm.classes) if not findings or name in findings.classes}
    if findings:
        count = sum(map(len, results.values()))
        about = f"{findings.title}: {count:,} in {len(findings.photos):,} photos. They are model-labelled."
        body.append(f"<p>{escape(about)} Each caption starts with the score.</p>")
    if len(shown) > _MOST_CLASSES:
        body.append(f"<p>The first {_MOST_CLASSES} of {len(shown):,} classes are shown.</p>")
    shown = dict(list(shown.items())[:_MOST_CLASSES])
    if len(shown) > 1:
        body.append("<nav>" + " ".join(f'<a href="#c{k}">{escape(name)}</a>' for k, name in shown.items()) + "</nav>")
    count = min(max(_PICTURES // max(len(shown), 1), _IN_A_ROW[0]), _IN_A_ROW[1])
    for label, name in shown.items():
        body += [f'<section><h2 id="c{label}">{escape(name)}</h2>', *_galleries(results.get(name, []), count)]
        filters = Image.fromarray(draw_class(dpm, label).permute(1, 2, 0).numpy())
        filters.thumbnail((_FILTER_SIDE, _FILTER_SIDE))
        body.append(
            f"<h3>Filters: root, parts, deformation costs</h3>{_image(filters, f'The filters of {name}')}</section>"
        )
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{escape(title)}</title>'
    return "\n".join([f'<!doctype html><html lang="en">{head}<style>{_STYLE}</style>', *body, "</html>\n"])


class _Result(NamedTuple):
    score: float
    wrong: bool
    photo: Detections
    row: int


def _by_class(findings: Findings) -> dict[str, list[_Result]]:
    """Best first."""
    results: dict[str, list[_Result]] = {}
    for photo in findings.photos:
        scores, labels = photo.found["scores"].tolist(), photo.found["labels"].tolist()
        wrong = photo.found["wrong"].tolist() if "wrong" in photo.found else [False] * len(scores)
        for row, label in enumerate(labels):
            results.setdefault(findings.classes[label], []).append(_Result(scores[row], wrong[row], photo, row))
    return {name: sorted(own, key=lambda result: -result.score) for name, own in results.items()}


def _galleries(results: list[_Result], count: int) -> Iterator[str]:
    wrong, half = [result for result in results if result.wrong], (len(results) + 1) // 2
    galleries = {
        f"Surest of {len(results):,}": results[:half],
        "Least sure": results[half:][::-1],
        f"Wrong, surest of {len(wrong):,}": wrong,
    }
    for title, own in galleries.items():
        if own:
            yield f'<h3>{title}</h3><div class="gallery">{"".join(map(_figure, own[:count]))}</div>'


def _figure(result: _Result) -> str:
    name, verdict = result.photo.file_name, ", wrong" if result.wrong else ""
    picture = _image(draw_detections(result.photo, [result.row], THUMBNAIL_SIDE), name)
    return f"<figure>{picture}<figcaption><b>{result.score:.2f}{verdict}</b> {escape(name)}</figcaption></figure>"


def _image(picture: Image.Image, description: str) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=75)
    source = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    return f'<img alt="{escape(description)}" src="{source}">'
