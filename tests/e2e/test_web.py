"""The live page, in headless Chromium."""

import re
import signal

from playwright.sync_api import expect

from tests.e2e.commands import ROOT, Command, link, wait_until

SOME_POINTS = re.compile(r"([\d.]+,[\d.]+ ){2}")
DASHES_OF_TWO_EQUAL_LINES_AND_ANOTHER = """async () => {
    const { chart } = await import("./chart.js");
    const lines = [1, 1, 2].map((y, colour) => ({ name: "", colour, points: [[0, y], [9, y]] }));
    const drawn = chart({ name: "", lines }, 9).querySelectorAll("polyline");
    return [...drawn].map((line) => line.getAttribute("stroke-dasharray"));
}"""


def end_of(page, chart):
    """The last step of a chart's curves."""
    label = page.locator(f"[data-name={chart}] [role=img]").get_attribute("aria-label")
    return int(label.split()[-1])


def test_curves_grow_during_training_beside_the_seats_the_table_and_the_picture(page, tmp_path):
    agent = f"agent_0={ROOT}/examples/q_learner.py:QLearner"
    train = ("train", "FrozenLake-v1", "--seat", agent, "--steps", 10**9, "--web", "127.0.0.1:0")
    with Command(*train, cwd=tmp_path) as training:
        page.goto(link(training))
        returns, errors = end_of(page, "return"), end_of(page, "error")
        wait_until(lambda: end_of(page, "return") > returns and end_of(page, "error") > errors)
        expect(page.locator("[data-name=return] polyline")).to_have_attribute("points", SOME_POINTS)
        expect(page.locator(".seats")).to_contain_text("QLearner")
        expect(page.locator("aside")).to_contain_text(re.compile(r"[1-9][\d,]* of [\d,]+ rows"))
        expect(page.locator(".screen img")).to_have_js_property("naturalWidth", 256)
        assert page.evaluate(DASHES_OF_TWO_EQUAL_LINES_AND_ANOTHER) == [None, "7 7", None]
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        training.stop(signal.SIGINT)
    expect(page.get_by_role("status")).to_have_text("the server has stopped")
    expect(page.locator(".outcome")).to_contain_text("To go on: marl train --resume runs/")
