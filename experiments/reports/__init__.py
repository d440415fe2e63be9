"""`acnn report`: a self-contained HTML page about a model, a comparison, a sweep or a table."""

from pathlib import Path

from acnn_jax.errors import UsageError
from acnn_jax.files import write_atomically
from acnn_jax.paths import parse_local_path, parse_path, resolve_path

from ..commands.runs import load_model
from . import page
from .models import render_model_page
from .studies import render_study_sections


def report(
    model: str | Path, out: str | Path, data: str | Path | None = None, config: str | None = None
) -> Path:
    """Writes a self-contained HTML page about a model, or about a study's results.

    Args:
      model: a run directory, the name of a bundled model, or the `workdir` of `compare`,
        `sweep` or `reproduce`.
      out: the HTML file. An existing file is overwritten only if it is a report.
      data: the data source for a model's scores and samples. By default, a run uses its training
        data, and a bundled model its stored scores and offline samples.
      config: as in `load_model`.

    Returns:
      The path of the page.

    Example:
      >>> report("digits", "digits.html")  # doctest: +SKIP
      PosixPath('digits.html')
    """
    directory, out = parse_path(model, "model"), parse_local_path(out, "out")
    if out.exists() and not _is_report(out):
        raise UsageError(f"{out} is not a report, so it is not overwritten. Choose another --out.")
    source = None if data is None else str(data)
    if sections := render_study_sections(directory):
        html = page.render_document(resolve_path(directory).name, sections)
    else:
        html = render_model_page(load_model(model, config), source)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, html.encode())
    return out


def _is_report(path: Path) -> bool:
    return not path.is_dir() and page.GENERATOR_TAG.encode() in path.read_bytes()[:1000]
