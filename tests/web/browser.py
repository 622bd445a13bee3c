"""Helpers for the tests that drive the dashboard in headless Chromium."""

import json
import shutil
import subprocess
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]


@contextmanager
def open_page(base_url):
    """Fails on a script error, a native dialog, a CSP violation or a request outside `base_url`."""
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS
        )
        page, errors = browser.new_page(base_url=base_url), []
        page.on("pageerror", errors.append)
        page.on("dialog", errors.append)
        page.on(
            "request",
            lambda request: (
                request.url.startswith(base_url.rstrip("/")) or errors.append(request.url)
            ),
        )
        page.on(
            "console",
            lambda message: "Content Security" in message.text and errors.append(message.text),
        )
        yield page
        assert not errors, errors


def run_cli(*arguments):
    command = ["shiftboss", "--json", *map(str, arguments)]
    return json.loads(subprocess.check_output(command))


def visit_route(page, route):
    page.goto(f"#/{route}")
    expect(page.locator(".page")).to_have_attribute("data-key", f"/{route.split('?')[0]}")


def click_button(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def sign_in(page, user, password):
    page.get_by_label("User").fill(user)
    page.get_by_label("Password or token").fill(password)
    page.keyboard.press("Enter")
