import json
import re
import shutil

import pytest
from acnn_jax.experiments.reports import page
from acnn_jax.experiments.reports.models import plot_training_curves

from acnn_jax import UsageError, experiments


@pytest.fixture(scope="module")
def digits_page(tmp_path_factory):
    return experiments.report("digits", tmp_path_factory.mktemp("report") / "digits.html")


def test_bundled_model_report_is_self_contained_and_labels_offline_samples(digits_page):
    html = digits_page.read_text("utf-8")
    assert "MNIST, 90,000 test samples" in html
    assert "scikit-learn&#x27;s digits, enlarged. These are offline samples" in html
    assert {url[:11] for url in re.findall(r'(?:src|href)="([^"]*)', html)} == {"data:image/"}


def test_slider_starts_at_ground_truth_side_value(digits_page):
    slider = digits_page.read_text("utf-8").split('<input type="range"')[1]
    initial_index = int(re.search(r'value="(\d+)"', slider)[1])
    frame_values = re.findall(r"is conditioned on (noise [\d.]+)\.<", slider)
    true_values = set(re.findall(r"<figcaption>(noise [\d.]+)<", slider))
    assert {frame_values[initial_index]} == true_values


@pytest.mark.parametrize(
    ("validation_metrics", "expected_titles"),
    [({"validation/mae": 0.5}, ["train loss", "validation mae"]), ({}, ["train loss"])],
)
def test_training_curves_include_validation_only_if_recorded(validation_metrics, expected_titles):
    rows = [{"step": 1, "train/loss": 2.0}, {"step": 2, "train/loss": 1.0} | validation_metrics]
    figure = plot_training_curves(rows, "mae")
    assert [axes.get_title() for axes in figure.axes] == expected_titles


def test_user_text_is_escaped():
    markup = '<script>x</script>"![a](b)'
    section = page.render_markdown(f"| {markup} |\n|---|") + page.render_slider(markup, [], 0)
    html = page.render_document(markup, {markup: section})
    assert html.count("<script>") == 1
    assert "<img" not in html


def test_table_report_renders_and_overwrites_only_reports(published, tmp_path):
    (tmp_path / "transfer.json").write_text(json.dumps(published("transfer-sun397")))
    for _ in range(2):
        html = experiments.report(tmp_path, tmp_path / "page.html").read_text("utf-8")
    assert (html.count("<img"), html.count("<tr>")) == (2, 9)
    with pytest.raises(UsageError, match="not a report"):
        experiments.report(tmp_path, tmp_path / "transfer.json")


@pytest.mark.slow
def test_slider_changes_filters_in_browser(digits_page):
    api = pytest.importorskip("playwright.sync_api", reason="Playwright is in the peers extra")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with api.sync_playwright() as playwright:
        tab, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto(digits_page.as_uri())
        frame, filter_urls = tab.locator("input + div > div:visible"), []
        for key, value in (("Home", "0"), ("End", "0.8")):
            tab.get_by_label("noise", exact=True).press(key)
            assert f"conditioned on noise {value}." in frame.inner_text()
            filter_urls.append(frame.locator("img").first.get_attribute("src"))
        assert filter_urls[0] != filter_urls[1]
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert not errors
