"""Renders the HTML elements of a report. Titles, captions and other text are escaped."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

GENERATOR_TAG = '<meta name="generator" content="acnn-jax">'
PLOT_COLOR = "#4878a8"

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #1c2430; background: white }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5dae1 }
table { border-collapse: collapse; display: block; overflow-x: auto; margin: 1rem 0;
        font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; border-bottom: 1px solid #e4e8ed; white-space: nowrap }
th { text-align: left }
img { max-width: 100%; vertical-align: top } body > img { margin: .8rem .8rem .8rem 0 }
figure { margin: 0 } .row p { margin: 0; max-width: 14rem; font-size: .85rem }
.row > div { width: 14rem; overflow-wrap: anywhere }
figcaption { font-size: .85rem; color: #4a5565; max-width: 18rem }
.row { display: flex; flex-wrap: wrap; gap: .8rem; margin: .8rem 0 }
.row img { width: var(--width); image-rendering: var(--rendering) }
input[type=range] { width: min(30rem, 100%); display: block }
"""
_SCRIPT = """
for (const slider of document.querySelectorAll("input[type=range]")) {
  const frames = [...slider.nextElementSibling.children];
  slider.oninput = () => frames.forEach((frame, i) => frame.hidden = i != slider.value);
  slider.oninput();
}
"""


def render_document(title: str, sections: Mapping[str, str]) -> str:
    """Returns a complete page. `sections` has HTML by section title."""
    body = "".join(f"<h2>{escape(name)}</h2>\n{html}\n" for name, html in sections.items())
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8">{GENERATOR_TAG}\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>\n"
        f"<h1>{escape(title)}</h1>\n{body}<script>{_SCRIPT}</script></html>\n"
    )


def render_paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def render_markdown(text: str) -> str:
    """Renders only tables and emphasis: links, images and raw HTML remain text."""
    return str(MarkdownIt("zero").enable(["table", "emphasis", "escape"]).render(text))


def render_figure(figure: Figure, alt_text: str) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    width = round(figure.get_figwidth() * 96)
    return f'<img width="{width}" alt="{escape(alt_text)}" src="{_encode_data_url(buffer, "png")}">'


def render_image(pixels: NDArray[np.uint8], caption: str, width: int = 0) -> str:
    """Renders an image with a caption. Small images are upscaled without interpolation."""
    image, buffer = Image.fromarray(pixels), io.BytesIO()
    is_small = max(image.size) <= 128
    image_format = "png" if is_small else "jpeg"
    image.save(buffer, image_format, quality=92)
    width = width or (112 if is_small else min(max(image.width, 220), 320))
    style = f"--width: {width}px; --rendering: {'pixelated' if is_small else 'auto'}"
    url = _encode_data_url(buffer, image_format)
    return (
        f'<figure style="{style}"><img alt="{escape(caption)}" src="{url}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
    )


def render_row(elements: Iterable[str]) -> str:
    return f'<div class="row">{"".join(elements)}</div>'


def render_slider(label: str, frames: Sequence[str], initial_index: int) -> str:
    """Renders a slider that selects which of the HTML `frames` is visible."""
    attributes = f'aria-label="{escape(label)}" max="{len(frames) - 1}" value="{initial_index}"'
    content = "".join(f"<div>{frame}</div>" for frame in frames)
    return f'<input type="range" {attributes}><div>{content}</div>'


def _encode_data_url(buffer: io.BytesIO, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
