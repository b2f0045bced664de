"""The site in headless Chromium."""

import os
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from stored_results import case, write_asv, write_ours

import gradgauge
from gradgauge import Check
from gradgauge.reports.files import write_report
from gradgauge.results.store import read_run
from gradgauge.results.tables import Tables
from support import commit_all, git, run_module

CHROMIUM = os.environ.get("CHROMIUM") or next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH, or $CHROMIUM")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Eight commits on two devices. At the fifth, the fastest variant of `first` slows by 24%."""
    folder = tmp_path_factory.mktemp("site")
    for n in range(8):
        results = [
            case(time * speed, routine, variant, dtype=dtype, device=device, error=error)
            for routine, dtype, error in (
                ("first", "float32", 1.5e-7),
                ("second", "bfloat16", 2e-3),
            )
            for device, speed in (("cpu", 1), ("cuda", 0.25))
            for variant, time in (
                ("ours", 1e-3 * (1.24 if n >= 4 and routine == "first" else 1)),
                ("slow", 0.2),
                ("torch", 0.1),
                ("torch_mv", 1e-6),
            )
        ]
        write_ours(
            folder / f"runs/{n}", results, commit := commit_all(folder, f"Change {n}"), n + 1
        )
    git(folder, "remote", "add", "origin", "git@example.org:team/code.git")
    wrong, empty = case(None, "first", workload="huge"), case(None, "first", workload="empty")
    wrong.judge([Check("value", 30.0, "is 3, should be 2", error=0.5)])
    wrong.record("error", 0.5), wrong.record("bound_used", 30.0)
    empty.judge([Check.unchecked("value", "the tensors are empty")])
    worse, other = case(None, "first", workload="tiny"), case(None, "second", workload="empty")
    worse.judge(
        [
            Check("value", 92.6, "is 1, should be 2", error=0.6),
            Check("gradient", 234.0, "is 0", error=0.7),
        ]
    )
    worse.record("error", 0.7), worse.record("bound_used", 234.0)
    other.judge([Check.unchecked("value", "there is nothing")])
    results = [wrong, worse, empty, other, case(1, "first")]
    write_ours(folder / "runs/verify", results, commit, command="verify")
    bounded = {"first.w.track_error": [[0.1], [["'ours'"], ["'float32'"], ["'cpu'"], ["'1'"]]]}
    write_asv(folder / "runs/asv", commit, bounded)
    assert run_module("gradgauge", "report", "runs", "--out", "site", cwd=folder).returncode == 0
    for name in ("7", "verify"):
        run = read_run(folder / "runs" / name / "results.json")
        write_report(run, Tables.of_run(run), folder / "runs" / name, "")
    return folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser, folder):
    trouble = []
    with browser.new_context(has_touch=True, base_url=f"{folder.as_uri()}/") as context:
        page = context.new_page()
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("requestfailed", lambda r: "ABORTED" in r.failure or trouble.append(r.url))
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
        page.goto("site/index.html")
        yield page
    assert not trouble


def shown(page, selector):
    return page.locator(f"main:visible {selector}:visible")


def test_the_overview_puts_losses_first_and_no_reference_is_a_rival(page):
    rows = shown(page, ".ratio:not(.axis)")
    assert rows.count() == 8
    assert ["slower" in text for text in rows.all_inner_texts()] == [True] * 4 + [False] * 4
    assert "0.50x" in rows.first.inner_text()
    assert "torch_mv" not in page.inner_text("main")
    assert "2 failed checks, 2 regressions, no improvements, 2 unchecked" in page.inner_text(
        ".banner"
    )


@pytest.mark.parametrize("gesture", ["hover", "tap"])
def test_a_regression_is_seen_and_each_point_can_be_read(page, folder, gesture):
    shown(page, ".items li[data-device=cpu]:has(.plot) > div > a").click()
    plot, heights = page.locator("figure.sought .plot"), []
    box = plot.bounding_box()
    for across, words in ((0.52, "1 ms (990 µs to 1.01 ms)"), (0.6, "1.24 ms")):
        getattr(plot, gesture)(position={"x": across * box["width"], "y": 8})
        expect(page.locator("#tip")).to_contain_text(words)
        heights.append(page.locator(".mark").bounding_box()["y"])
    assert heights[0] - heights[1] > 80
    assert "Change 4" in page.inner_text("#tip")
    commit = git(folder, "rev-parse", "HEAD~3")
    assert page.get_attribute("#tip a", "href") == f"https://example.org/team/code/commit/{commit}"
    assert "first-w-float32-ours-time" in page.get_attribute("figure.sought a", "href")
    assert shown(page, "figure:has(img)").count() == 2  # The series that never moved are rows.
    assert "≤ 1.0e-01" in page.inner_text("main")


@pytest.mark.parametrize("start", ["site/index.html", "runs/verify/index.html"])
def test_a_failure_leads_to_its_finding_and_shows_in_a_map_of_one_dtype(page, start):
    page.goto(start)
    page.click("a:visible:text('first, ours, float32, huge')")
    expect(page.locator(".sought")).to_contain_text("gradgauge verify --routine first")
    cell = shown(page, ".map td.failed").first
    assert cell.bounding_box()["width"] > 40
    assert cell.inner_text().split() == ["✖", "5.0e-01", "30x"]
    shown(page, ".map td.unchecked").hover()
    expect(page.locator("#tip")).to_contain_text("the tensors are empty")


@pytest.mark.parametrize("start", ["site/index.html", "runs/7/index.html"])
def test_filters_leave_nothing_else_and_survive_links_and_back(page, start):
    page.goto(start)
    page.select_option("select[name=dtype]", "bfloat16")
    expect(shown(page, ".ratio:not(.axis)")).to_have_count(4)
    assert "float32" not in page.inner_text("main:visible")
    page.select_option("select[name=variant]", "slow")
    expect(shown(page, ".ratio:not(.axis)")).to_have_count(2)
    shown(page, ".ratio a").first.click()
    expect(page.locator("h1:visible")).to_have_text("second")
    assert "2.0e-03 (10% of its bound)" in page.inner_text("main:visible")
    assert shown(page, "svg g[data-variant=ours]").count() == 0
    assert shown(page, "svg g[data-variant=slow]").count() == 2

    page.select_option("select[name=routine]", "first")
    expect(shown(page, ".empty")).to_be_visible()
    assert shown(page, "h2").count() == 0
    page.go_back()
    expect(page.locator("h1:visible")).to_have_text("second")
    expect(page.locator("select[name=routine]")).to_have_value("second")
    expect(page.locator("select[name=dtype]")).to_have_value("bfloat16")


def test_two_devices_say_which_is_faster(page):
    assert "cuda is faster in 1 of 1 cases, by 4.00x" in page.inner_text("main")
    page.click("nav >> text=Devices")
    expect(shown(page, ".ratio:not(.axis)").first).to_contain_text("faster: cuda, by 4.00x")


def test_an_audit_has_the_same_pages(page, tmp_path):
    with gradgauge.audit(tmp_path):
        torch.tensor([-1.0, 2.0]).tanh().sqrt()
    page.goto((tmp_path / "index.html").as_uri())
    assert "The first failure is aten.sqrt" in page.inner_text(".banner")
    plot = shown(page, ".plot")
    plot.hover(position={"x": plot.bounding_box()["width"] / 2, "y": 5})
    expect(page.locator("#tip")).to_contain_text("aten.sqrt, forward")


def test_every_axis_has_two_labels_and_no_page_scrolls_sideways(page, folder):
    page.set_viewport_size({"width": 360, "height": 700})
    pages = [file.as_uri() for file in folder.glob("site/*.html")]
    names = [file.stem for file in folder.glob("site/*.html")]
    pages += [f"runs/{run}/index.html#page={name}" for run in ("7", "verify") for name in names]
    for address in pages:
        page.goto(address)
        page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
    for file in (*folder.glob("site/*.html"), *folder.glob("site/charts/*.svg")):
        for chart in file.read_text().split('id="figure_1"')[1:]:
            assert min(chart.count('id="xtick_'), chart.count('id="ytick_')) >= 2, file.name


def tally(page):
    return dict(text.split("\n")[::-1] for text in shown(page, ".tally a").all_inner_texts())


def test_the_tally_adds_up_from_the_rows_under_any_filter(page):
    counts = {"regressed": 2, "failed": 2, "not checked": 2, "faster": 4, "level": 0, "slower": 4}
    assert tally(page) == {name: str(count) for name, count in counts.items()}
    page.select_option("select[name=routine]", "second")
    expect(shown(page, ".ratio:not(.axis)")).to_have_count(4)
    assert list(tally(page).values()) == ["0", "0", "1", "2", "0", "2"]
    assert "first" not in page.inner_text("main").replace("Losses come first", "")
    page.click("[data-tally=unchecked]")
    expect(shown(page, ".sought tbody tr")).to_have_count(1)


def test_a_cell_its_tooltip_its_link_and_the_table_agree(page):
    assert shown(page, "tr[data-routine=first] .number").all_inner_texts()[-2:] == [
        "7.0e-01",
        "234x",
    ]
    shown(page, ".routines a").first.click()
    (cell := shown(page, ".map td.failed").last).hover()
    assert cell.inner_text().split() == ["✖", "7.0e-01", "234x"]
    expect(page.locator("#tip")).to_contain_text("gradient: is 0 (234x the bound)")
    cell.locator("a").click()
    for words in ("(234x the bound)", "--workload tiny"):
        expect(page.locator(".sought")).to_contain_text(words)


def test_all_works_by_keyboard(page):
    shown(page, ".routines a").first.click()
    page.focus("select[name=routine]")
    page.keyboard.press("ArrowDown")
    expect(page.locator("select[name=routine]")).to_have_value("second")
    expect(page.locator("h1")).to_have_text("first")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("second")

    page.goto("site/index.html")
    while not page.evaluate("document.activeElement.matches('.plot')"):
        page.keyboard.press("Tab")
    expect(page.locator("#tip")).to_contain_text("Change 0")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip")).to_contain_text("Change 1")
    page.keyboard.press("Escape")
    expect(page.locator("#tip")).to_be_hidden()
    shown(page, ".ratio a").first.focus()
    expect(page.locator("#tip")).to_contain_text("Speed:")
