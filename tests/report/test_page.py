import dataclasses
import html
import json
import os
import re
import shutil
import subprocess

import pytest

from quantize_cli.errors import printable
from quantize_cli.report.page import render_html
from tests.report.results import (
    AWKWARD,
    awkward_result,
    failure,
    full_result,
    layer,
    result,
    tensor,
)

BROWSER = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"""

# The report's own policy lets no other script in, so a parent page works it as a user would.
DRIVER = """<iframe src="report.html" width="1200" height="800"></iframe><script>
onload = () => {
  const page = frames[0].document, all = (selector) => [...page.querySelectorAll(selector)];
  const shown = () => all("#m0 tbody tr").filter((row) => row.offsetHeight);
  const seen = {
    bars: all("#m0 svg a rect").filter((bar) => bar.getBoundingClientRect().height).length,
    rows: shown().length,
    histograms: all("#m0 figure path.kept").length,
    curves: all("#m0 figure .kl").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
    images: page.images.length,
    requests: frames[0].performance.getEntriesByType("resource").length,
    title: page.querySelector("#m1 h1").textContent,
  };
  all("#m0 th").find((heading) => heading.textContent == "SQNR").click();
  seen.noisiest = shown()[0].cells[0].textContent;
  const filter = page.querySelector("#m0 input[placeholder*=layers]");
  filter.value = "LAYER99";
  filter.dispatchEvent(new Event("input"));
  seen.filtered = shown().length;
  document.body.innerHTML = "<pre></pre>";
  document.body.firstChild.textContent = JSON.stringify(seen);
};
</script>"""


def large_result():
    histogram = tuple(1000 // (1 + i) for i in range(128))
    return result(
        layers=tuple(layer(f"layer{i}", sqnr_db=5 + abs(i - 700) / 4) for i in range(1000)),
        tensors=tuple(
            dataclasses.replace(tensor(f"t{i}"), histogram=histogram) for i in range(1000)
        ),
    )


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on PATH to open the HTML report in")
def test_a_browser_draws_sorts_and_filters_a_thousand_layers(tmp_path):
    page = render_html([large_result(), awkward_result()])
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    (tmp_path / "driver.html").write_text(DRIVER)
    command = [BROWSER, *FLAGS.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root without it.
    command.append((tmp_path / "driver.html").as_uri())
    dom = subprocess.run(command, capture_output=True, text=True, timeout=180, check=True).stdout
    assert json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom)[1])) == {
        "bars": 1000,
        "rows": 1000,
        "histograms": 1000,
        "curves": 1000,
        "overflows": False,
        "images": 0,
        "requests": 0,
        "title": printable(AWKWARD),
        "noisiest": "layer700",
        "filtered": 11,
    }


def test_a_thousand_layers_make_a_small_file():
    assert len(render_html([large_result()])) < 3_000_000


def test_the_page_refers_to_nothing_outside_itself():
    page = render_html([full_result(), failure()])
    assert not re.search(r'src=|href="[^#]|url\(|@import|https?:', page)


def test_the_verdict_comes_before_the_figures_and_the_details():
    page = render_html([full_result()]).partition("<body>")[2]
    parts = ["Done", "4.00x smaller", "1.75x faster", "30.0 dB", "pruning alone", "Error by layer"]
    parts += ["excluded by --exclude", "Activation ranges", "QLinearConv"]
    positions = [page.index(part) for part in parts]
    assert positions == sorted(positions)


def test_names_are_escaped_everywhere():
    page = render_html([awkward_result(), awkward_result()])
    assert not any(raw in page for raw in ("<img", "\x1b", "\u202e"))


def test_a_failure_shows_its_error():
    assert "gone.onnx: no such file." in render_html([failure()])


@pytest.mark.parametrize(
    "changes",
    [
        {"minimum": 0.0, "maximum": 0.0, "low": 0.0, "high": 0.0, "histogram": (0, 0)},
        {"minimum": 3.0, "maximum": 3.0, "histogram": (7,)},
        {"minimum": float("inf"), "maximum": float("-inf"), "histogram": ()},
        {"kl_curve": ((1.0, float("inf")), (2.0, 0.0), (3.0, float("nan")), (4.0, 0.0))},
    ],
)
def test_a_degenerate_tensor_gives_only_finite_coordinates(changes):
    page = render_html([result(tensors=(dataclasses.replace(tensor("t"), **changes),))])
    assert not re.search(r"nan|inf", re.search("<figure>.*</figure>", page)[0])
