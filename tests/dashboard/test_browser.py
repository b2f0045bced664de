"""The site in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from stored_results import case, write_ours

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH, or $CHROMIUM")


@pytest.fixture
def page(gradgauge, tmp_path):
    for n in range(2):
        results = [
            case(
                1 + threads,
                routine,
                variant,
                dtype=dtype,
                device=device,
                threads=threads,
                memory=1e6 * (1 + n),
            )
            for routine, dtype in (
                ("first", "float32"),
                ("first", "float16"),
                ("second", "float32"),
            )
            for device, threads in (("cpu", 1), ("cuda", 1))
            for variant in ("ours", "torch")
        ]
        write_ours(tmp_path / f"runs/{n}", results, f"{n}" * 40, n + 1)
    assert gradgauge("report", "runs", "--out", "site", cwd=tmp_path).status == 0
    trouble = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("requestfailed", lambda r: "ABORTED" in r.failure or trouble.append(r.url))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
        page.goto((tmp_path / "site/index.html").as_uri())
        yield page
    assert not trouble


def test_filters_links_and_widths(page, tmp_path):
    def shown(selector):
        return page.locator(f"{selector}:visible").count()

    assert shown(".items li") == 6
    for name, value, left in (
        ("routine", "first", 4),
        ("device", "cuda", 2),
        ("dtype", "float16", 1),
    ):
        page.select_option(f"select[name={name}]", value)
        page.wait_for_function(
            "n => document.querySelectorAll('.items li:not([hidden])').length == n", arg=left
        )
    page.reload()
    assert shown(".items li") == 1

    page.click(".items li:visible a")
    page.wait_for_selector("figure.sought")
    assert page.inner_text("h1") == "first"
    assert "peak memory" in page.inner_text("figure.sought")
    assert shown("figure") == 4  # Three histories, and speed against error.
    page.wait_for_function("document.querySelector('figure.sought img').naturalWidth > 0")
    data = tmp_path / "site" / page.get_attribute("figure.sought a", "href")
    assert "2000000" in data.read_text()

    page.select_option("select[name=routine]", "second")
    page.wait_for_url("**/second-*")
    assert page.input_value("select[name=device]") == "cuda"

    page.set_viewport_size({"width": 360, "height": 700})
    for file in tmp_path.glob("site/*.html"):
        page.goto(file.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, file.name
