"""Checks that the dashboard changes only what it displayed: `URL TOKEN [TEST...]`.

Runs in the directory that the Rust suite's confirmation test sets up. No supervisor is running.
"""

import re
import subprocess
import sys
from contextlib import contextmanager

from browser import click_button, open_page, run_cli, sign_in, visit_route
from playwright.sync_api import expect

URL, TOKEN, *SELECTED_TESTS = sys.argv[1:]
API_URLS = re.compile("/v1/")


def dispatch_jobs(queue, job_count, *flags):
    arguments = ["dispatch", "act", "--queue", queue, *flags]
    return [run_cli(*arguments)["id"] for _ in range(job_count)]


def flush_queue(queue, worker="./test-worker", exit_code=0):
    command = ["shiftboss", "flush", "--queue", queue, "--", worker]
    assert subprocess.run(command, check=False).returncode == exit_code


def list_statuses(queue):
    return {job["id"]: job["status"] for job in run_cli("list", "--queue", queue)}


def get_row(page, text):
    return page.get_by_role("row").filter(has_text=text).first


def confirm_dialog(page, label, expected_message):
    click_button(page.get_by_role("dialog"), label)
    expect(page.get_by_role("status")).to_contain_text(expected_message)


@contextmanager
def block_refreshes(page):
    """Fails the page's GET requests, so that it keeps displaying its current data."""

    def handle_request(route):
        route.abort() if route.request.method == "GET" else route.continue_()

    page.route(API_URLS, handle_request)
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    yield
    page.unroute(API_URLS)


def test_bulk_actions_skip_jobs_buried_after_the_count(page):
    for verb, result, status in [
        ("Delete", "Deleted 2 jobs", None),
        ("Redrive", "Redrove 2 jobs", "pending"),
    ]:
        queue = f"bulk-{verb}"
        older, first, second, newer = dispatch_jobs(queue, 4)
        run_cli("bury", first, second)
        visit_route(page, f"dead?queue={queue}")
        click_button(get_row(page, queue), verb)
        expect(page.get_by_role("dialog")).to_contain_text(f"{verb} 2 jobs?")
        run_cli("bury", older, newer)
        expect(page.get_by_role("dialog").locator("dd")).to_have_text(["buried", "act", queue])
        confirm_dialog(page, verb, result)
        statuses = [list_statuses(queue).get(id) for id in (older, first, newer)]
        assert statuses == ["buried", status, "buried"], statuses


def test_no_type_link_preserves_filter(page):
    untyped = dispatch_jobs("mixed", 2, "--max-attempts", 1)
    flush_queue("mixed", "./untyped-failure", exit_code=3)
    [typed] = dispatch_jobs("mixed", 1)
    run_cli("bury", typed)
    visit_route(page, "dead")
    page.get_by_role("link", name="(no type)").click()
    expect(page).to_have_url(re.compile("error_type=$"))
    expect(page.get_by_role("link", name=re.compile(r"^#\d"))).to_have_count(2)
    page.get_by_label("Handler").fill("")
    click_button(page, "Search")
    expect(page).to_have_url(re.compile(r"\?error_type=&queue=mixed$"))
    page.reload()
    click_button(page, "Redrive these")
    expect(page.get_by_role("dialog").locator("dd")).to_have_text(["(no type)", "any", "mixed"])
    confirm_dialog(page, "Redrive", "Redrove 2 jobs")
    assert list_statuses("mixed") == dict.fromkeys(untyped, "pending") | {typed: "buried"}


def test_clear_skips_jobs_that_arrive_after_the_count(page):
    dispatch_jobs("growing", 2)
    visit_route(page, "queues")
    click_button(get_row(page, "growing"), "Clear")
    expect(page.get_by_role("dialog")).to_contain_text("2 waiting jobs of growing")
    [late_job] = dispatch_jobs("growing", 1)
    confirm_dialog(page, "Clear", "Deleted 2 jobs")
    assert list_statuses("growing") == {late_job: "pending"}


def test_navigation_closes_dialog(page):
    [job] = dispatch_jobs("kept", 1)
    visit_route(page, "jobs")
    visit_route(page, "queues")
    click_button(get_row(page, "kept"), "Clear")
    expect(page.get_by_role("dialog")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("Jobs")
    expect(page.locator("dialog")).to_have_count(0)
    assert list_statuses("kept") == {job: "pending"}


def test_navigation_prevents_pending_dialog(page):
    run_cli("bury", *dispatch_jobs("slow", 1))
    visit_route(page, "dead?queue=slow")
    button = get_row(page, "slow").get_by_role("button", name="Delete").element_handle()
    intercepted_routes = []
    page.route("**/dlq/purge", lambda route: intercepted_routes.append(route))
    with page.expect_request("**/dlq/purge"):
        button.click()
    visit_route(page, "schedules")
    intercepted_routes[0].continue_()
    while button.evaluate("button => button.isBusy && !document.querySelector('dialog')"):
        page.wait_for_timeout(20)
    assert page.locator("dialog").count() == 0
    page.unroute("**/dlq/purge")


def test_rejects_retry_after_job_completes(page):
    [job] = dispatch_jobs("stale-retry", 1)
    run_cli("bury", job)
    visit_route(page, f"jobs/{job}")
    with block_refreshes(page):
        run_cli("retry", job)
        flush_queue("stale-retry")
        click_button(page, "Retry")
        expect(page.get_by_role("status")).to_contain_text("is now completed")
    assert list_statuses("stale-retry") == {job: "completed"}


def test_rejects_cancel_and_delete_after_job_changes(page):
    [job] = dispatch_jobs("stale-delete", 1)
    for verb, concurrent_commands, message in [
        ("Cancel", ["cancel", "retry"], "has been retried"),
        ("Delete", ["bury"], "is now buried"),
    ]:
        visit_route(page, f"jobs/{job}")
        page.reload()
        click_button(page, verb)
        expect(page.get_by_role("dialog").locator("dd")).to_have_text(
            ["act", "stale-delete", "pending"]
        )
        for command in concurrent_commands:
            run_cli(command, job)
        confirm_dialog(page, f"{verb} the job", message)
    assert list_statuses("stale-delete") == {job: "buried"}


def test_pause_preserves_existing_pause_mode(page):
    dispatch_jobs("stale-pause", 1)
    visit_route(page, "queues")
    with block_refreshes(page):
        run_cli("pause", "stale-pause", "--mode", "all")
        click_button(get_row(page, "stale-pause"), "Pause")
        expect(page.get_by_role("status")).to_have_text("Paused stale-pause")
    [queue] = run_cli("status", "--queue", "stale-pause")["queues"]
    assert queue["pause_mode"] == "all"


def test_approval_targets_displayed_wait(page):
    run = run_cli("workflow", "start", "two_approvals")["id"]
    visit_route(page, f"workflows/{run}")
    click_button(page, "Approve")
    run_cli("workflow", "approve", run)
    confirm_dialog(page, "Approve", "is not at wait")
    assert run_cli("workflow", "status", run)["step"] == 1
    expect(page.locator("[aria-current=step]")).to_contain_text("second")
    click_button(page, "Approve")
    expect(page.get_by_role("dialog")).to_contain_text("1 (second)")
    confirm_dialog(page, "Approve", "Sent approval")
    assert run_cli("workflow", "status", run)["status"] == "completed"


def test_rejects_run_actions_after_run_changes(page):
    run = run_cli("workflow", "start", "two_approvals")["id"]
    visit_route(page, f"workflows/{run}")
    click_button(page, "Cancel")
    run_cli("workflow", "approve", run)
    confirm_dialog(page, "Cancel the run", "has changed since revision")

    run_cli("workflow", "pause", run)
    expect(page.get_by_role("button", name="Resume")).to_be_visible()
    with block_refreshes(page):
        run_cli("workflow", "resume", run)
        run_cli("workflow", "pause", run)
        click_button(page, "Resume")
        expect(page.get_by_role("status")).to_contain_text("it is paused")
    assert run_cli("workflow", "status", run)["status"] == "paused"


with open_page(URL) as browser_page:
    browser_page.goto(URL)
    sign_in(browser_page, "", TOKEN)
    expect(browser_page.get_by_role("button", name="Sign out")).to_be_visible()
    for name in SELECTED_TESTS or [key for key in globals() if key.startswith("test_")]:
        print(name, flush=True)
        globals()[name](browser_page)
