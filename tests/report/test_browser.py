"""The report in headless Chromium: ./dev check-report."""

import json
import shutil

import pytest
from plans import HOSTILE

playwright = pytest.importorskip("playwright.sync_api", reason="./dev check-report runs these")


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "Chromium is not on PATH; on Debian, apt-get install chromium"
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def show(browser, cli, tmp_path):
    """Opens a plan's report. It must ask for nothing more, and raise no error or dialog."""
    events, pages = [], []

    def show(plan, *flags, **options):
        path = tmp_path / "plan.html"
        cli.run("report", plan, *flags, "-o", path)
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        for kind in ("pageerror", "dialog", "console"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda each: each.url == path.as_uri() or events.append(each))
        page.goto(path.as_uri())
        return page

    yield show
    for page in pages:
        page.close()
    assert not events


def test_it_works_by_keyboard(show, evaluated):
    page = show(evaluated())
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "zoom"
    plot = page.locator(".zoomable .plot").first
    width = plot.bounding_box()["width"]
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    assert plot.bounding_box()["width"] == pytest.approx(2 * width, abs=1)

    rows = page.locator(".op:visible")
    everything = rows.count()
    page.keyboard.press("/")
    page.keyboard.type("Layers.5.mlp.down")
    assert 0 < rows.count() < everything
    assert all("down_proj" in text for text in rows.all_text_contents())
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert rows.count() == 0
    page.fill("#search", "layers.8.mlp")
    assert page.text_content("#found") == "0 rows match."


def luminance(colour):
    channels = [int(each) / 255 for each in colour[4:-1].split(",")]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_is_legible_in_both_schemes(show, evaluated, scheme):
    page = show(evaluated(flags="--memory 1GiB"), color_scheme=scheme)
    pairs = page.eval_on_selector_all(
        "h1, a, .note, .card dt, .card dd, .warnings li, summary span, td, .side span",
        """all => all.map(each => {
            let back = each;
            const behind = () => getComputedStyle(back).backgroundColor;
            while (behind().startsWith("rgba")) back = back.parentNode;
            return [getComputedStyle(each).color, behind()];
        })""",
    )
    assert (luminance(pairs[0][1]) < 0.5) == (scheme == "dark")
    for pair in pairs:
        dark, light = sorted(map(luminance, pair))
        assert (light + 0.05) / (dark + 0.05) >= 4.5, pair  # WCAG's level AA.


def test_a_narrow_window_does_not_scroll_sideways(show, evaluated):
    page = show(evaluated(), viewport={"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def test_names_stay_text(show, hostile_plan):
    page = show(hostile_plan)
    assert HOSTILE in page.title()
    page.fill("#search", HOSTILE)
    assert page.locator(".op:visible code").first.text_content() == HOSTILE
    assert page.locator("img").count() == 0


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (380, "dark")])
def test_a_comparison_has_its_marks_where_its_numbers_say(
    show, evaluated, comparison, width, scheme
):
    plan = evaluated(flags="--tokens 1T --price 2.5")
    viewport = {"width": width, "height": 800}
    page = show(plan, "--compare", comparison, viewport=viewport, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("img").count() == 0
    assert page.locator("#clusters td", has_text=HOSTILE).count() == 2
    frame = page.locator(".costs").bounding_box()
    for each in page.locator(".costs text:visible").all():
        box = each.bounding_box()
        assert frame["x"] <= box["x"] <= frame["x"] + frame["width"] - box["width"]

    def centre(locator):
        box = locator.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    left, bottom = (centre(page.locator(".costs .rule").nth(1 - i))[i] for i in (0, 1))
    deadline = centre(page.locator(".costs line.late"))[0] - left
    rows = json.loads(comparison.read_text())["clusters"]
    scales = []
    for number, row in enumerate(rows[:3], 1):
        mark = page.locator(".costs g", has=page.locator(f"text:text-is('{number}')"))
        x, y = centre(mark.locator("circle"))
        assert x - left == pytest.approx(deadline * row["cost"]["training_days"] / 30, abs=2)
        scales.append((bottom - y) / row["cost"]["training_dollars"])
    assert max(scales) == pytest.approx(min(scales), rel=0.02)
