"""Tests the dashboard in headless Chromium. Arguments: `URL [SCREENSHOT_DIRECTORY]`.

Runs in the directory that the Rust suite's dashboard test sets up, with a supervisor running.
"""

import re
import sys

from browser import click_button, open_page, run_cli, sign_in, visit_route
from playwright.sync_api import expect

URL, SCREENSHOT_DIRECTORY = sys.argv[1], "".join(sys.argv[2:])
MARKUP = "<img src=x onerror=alert(1)>"
ROUTES = [
    "",
    "pools",
    "queues",
    "jobs",
    "jobs/1",
    "dead",
    "schedules",
    "workflows",
    "workflows/1",
]


def test_signs_in_with_password(page):
    page.goto(f"{URL.rstrip('/')}#/queues")
    sign_in(page, "root", "wrong")
    expect(page.get_by_role("alert")).to_contain_text("is wrong")
    sign_in(page, "root", "secret")
    expect(page.get_by_role("heading", level=1)).to_have_text("Queues")


def test_pages_fit_viewport_and_escape_markup(page):
    for scheme, width in [("light", 1280), ("dark", 1280), ("light", 375)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        for route in ROUTES:
            visit_route(page, route)
            expect(page.get_by_text("Failed to load the page")).to_have_count(0)
            assert page.locator("main img").count() == 0, route
            assert page.evaluate("document.documentElement.scrollWidth") <= width, route
            if SCREENSHOT_DIRECTORY:
                name = route.replace("/", "-") or "overview"
                page.screenshot(
                    path=f"{SCREENSHOT_DIRECTORY}/{name}-{scheme}-{width}.png",
                    full_page=True,
                )
    page.set_viewport_size({"width": 1280, "height": 800})
    visit_route(page, "jobs/4")
    expect(page.locator(".error-message").first).to_have_text(f"{MARKUP} {MARKUP}")
    visit_route(page, "jobs/1")
    for title in ("Payload", "Attempts"):
        card = page.locator("section", has=page.get_by_role("heading", name=title))
        expect(card).to_contain_text(MARKUP)
    expect(page.locator("main")).to_contain_text("12345678901234567890123")


def test_stores_search_filters_in_url(page):
    visit_route(page, "jobs")
    page.get_by_label("Handler").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"#/jobs\?handler=%3Cimg"))
    expect(page.get_by_role("row")).to_have_count(4)
    page.reload()
    expect(page.get_by_label("Handler")).to_have_value(MARKUP)
    page.get_by_label("Status").select_option("completed")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.get_by_label("Id").fill("2")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Job 2")
    expect(page.get_by_role("heading", level=1)).to_be_focused()


def test_refresh_preserves_input_and_focus(page):
    visit_route(page, "jobs?queue=later")
    page.get_by_label("Handler").fill("half typed")
    job_id = run_cli("dispatch", "ok", "--queue", "later")["id"]
    expect(page.get_by_role("link", name=f"#{job_id}")).to_be_visible()
    expect(page.get_by_label("Handler")).to_have_value("half typed")
    expect(page.get_by_label("Handler")).to_be_focused()


def test_confirmation_shows_job_count(page):
    visit_route(page, "queues")
    click_button(page.get_by_role("row").filter(has_text="later"), "Clear")
    expect(page.get_by_role("dialog")).to_contain_text("Delete 1 waiting job of later?")
    page.keyboard.press("Escape")
    assert run_cli("status", "--queue", "later")["queues"][0]["pending"] == 1
    click_button(page.get_by_role("row").filter(has_text=MARKUP), "Pause")
    expect(page.get_by_role("row").filter(has_text=MARKUP)).to_contain_text("paused")

    visit_route(page, "dead")
    click_button(page.get_by_role("row").filter(has_text=MARKUP).first, "Redrive")
    expect(page.get_by_role("dialog")).to_contain_text("Redrive 3 jobs?")
    click_button(page.get_by_role("dialog"), "Redrive")
    expect(page.get_by_role("status")).to_have_text("Redrove 3 jobs")
    audit_entry = run_cli("audit")[0]
    assert (audit_entry["principal"], audit_entry["action"], audit_entry["count"]) == (
        "root",
        "dlq redrive",
        3,
    )
    assert [group["handler"] for group in run_cli("dlq")] == ["fails"]


def test_approves_and_rejects_runs(page):
    for run_id, verb, status in [(1, "Approve", "completed"), (2, "Reject", "failed")]:
        visit_route(page, f"workflows/{run_id}")
        click_button(page, verb)
        page.get_by_label("Data to send").fill('{"by": "me"}')
        click_button(page.get_by_role("dialog"), verb)
        expect(page.get_by_role("heading", level=1)).to_contain_text(status)
    assert run_cli("workflow", "status", "1")["state"]["approval"] == {"by": "me"}


def test_hides_actions_from_viewer(page):
    click_button(page, "Sign out")
    sign_in(page, "", run_cli("token", "add", "guest", "--role", "viewer")["token"])
    expect(page.get_by_text("guest, viewer")).to_be_visible()
    visit_route(page, "queues")
    expect(page.locator("main button")).to_have_count(0)
    run_cli("token", "remove", "guest")
    expect(page.get_by_label("Password or token")).to_be_visible()


with open_page(URL) as browser_page:
    test_signs_in_with_password(browser_page)
    test_pages_fit_viewport_and_escape_markup(browser_page)
    test_stores_search_filters_in_url(browser_page)
    test_refresh_preserves_input_and_focus(browser_page)
    test_confirmation_shows_job_count(browser_page)
    test_approves_and_rejects_runs(browser_page)
    test_hides_actions_from_viewer(browser_page)
