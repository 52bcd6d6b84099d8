"""The page and MLflow's compare view in a real browser, with nothing but loopback in reach."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import urljoin

import psutil
import pytest
from report_rows import SWEEP, everything, race, result, wrong
from rich.console import Console

from pipeline.records.results import write_results
from pipeline.reporting.compare.verdicts import CompareSettings
from pipeline.reporting.export import write_all
from pipeline.reporting.mlflow.publishing import publish
from pipeline.reporting.mlflow.store import Store
from pipeline.stages.compare import compare
from pipeline.stages.history import read_history, write_history

UI = [sys.executable, "-m", "pipeline.reporting.ui"]
ROOT = Path(__file__).parent.parent
PATIENCE_S = 120


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=PATIENCE_S * 1000)
    only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[only_loopback])


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1400, "height": 1000}) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        yield context.new_page()


def test_the_page_draws_its_charts_offline_at_any_width(page, tmp_path):
    write_all(tmp_path, everything(tmp_path), SWEEP)
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(address := (tmp_path / "report.html").as_uri())
    assert (requests, complaints) == ([address], [])
    assert page.locator("h2").first.inner_text() == "Failures"
    for section in "roofline", "size", "speedups", "accuracy", "telemetry", "failures", "timelines":
        assert page.locator(f"#{section} svg :is(circle, rect)").first.is_visible()
    cut_off = page.evaluate(
        """[...document.querySelectorAll("svg text, svg circle")].filter(part => {
            const inner = part.getBoundingClientRect()
            const outer = part.closest("svg").getBoundingClientRect()
            return inner.left < outer.left - 1 || inner.right > outer.right + 1
                || inner.top < outer.top - 1 || inner.bottom > outer.bottom + 1
        }).map(part => part.textContent)"""
    )
    assert cut_off == []
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400


def column(table, header):
    place = table.locator("th").all_inner_texts().index(header) + 1
    return table.locator(f"tbody tr:visible td:nth-child({place})").all_inner_texts()


def test_tables_sort_by_value_filter_and_keep_their_headers_in_sight(page, tmp_path):
    variant = "algo=66,tile=128x256,stages=64x4,cluster=2x1x1,swizzle=1,split_k=1,reduction=none"
    times_us = [900, 2e6, 15, 1500, *range(2000, 2060)]
    rows = [
        result(shape=(m, 64, 64), time_us=t, variant=variant) for m, t in enumerate(times_us, 1)
    ]
    write_all(tmp_path, [*rows, wrong()], SWEEP)
    page.goto((tmp_path / "report.html").as_uri())
    table, frame = page.locator("#results table"), page.locator("#results .scroll")
    assert frame.evaluate("each => each.scrollWidth == each.clientWidth")
    frame.evaluate("each => each.scrollTop = each.scrollHeight")
    assert table.locator("th").first.bounding_box()["y"] == pytest.approx(
        frame.bounding_box()["y"], abs=2
    )

    table.get_by_role("button", name="time").click()
    times = column(table, "time")
    assert times[:3] + times[-2:] == ["15.0 µs", "900 µs", "1.50 ms", "2.00 s", "-"]
    table.get_by_role("button", name="time").click()
    assert column(table, "time")[0] == "2.00 s"
    page.locator("#results input").fill("WRONG 4096")
    assert column(table, "backend") == ["last_row"]


def test_without_scripts_a_comparison_and_a_history_are_whole_and_link_to_reports(
    browser, tmp_path
):
    for night, time_us in enumerate([160, 200]):
        rows = race((4096, 4096, 4096), 200, time_us)
        write_results(folder := tmp_path / f"night #{night}", rows)
        write_all(folder, rows, replace(SWEEP, command=f"command {night}"))
    settings, console = CompareSettings(), Console(quiet=True)
    compare(tmp_path / "night #0", folder, settings, console)
    write_history(read_history([str(tmp_path)], settings), tmp_path / "history", console)
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        for path, night in (folder / "comparison.html", 0), (tmp_path / "history/history.html", 1):
            page.goto(path.as_uri())
            assert column(page.locator("table").first, "verdict")[0] == "slower"
            page.get_by_role("link", name="its report").first.click()
            assert page.locator("header pre").inner_text() == f"command {night}"


@pytest.fixture
def runs_link(browser, tmp_path):
    """What the UI prints for a store of one sweep."""
    store = Store.at(str(tmp_path / "mlflow.db"))
    rows = race((4096, 4096, 4096), 200, 160, quantization_error=0.003)
    rows.append(wrong(quantization_error=0.003))
    write_all(tmp_path, rows, SWEEP)
    publish(tmp_path, rows, SWEEP, store.uri, "gemm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*UI, "--port", str(port), "--uri", store.uri]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as server:
        try:
            link = re.search(r"http://\S+", server.stdout.readline())[0]
            deadline = time.monotonic() + PATIENCE_S
            while not (addresses := listening(server)):
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            assert addresses == {("127.0.0.1", port)}
            yield link
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def listening(server):
    return {
        tuple(connection.laddr)
        for process in psutil.Process(server.pid).children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def test_mlflow_lists_the_sweep_compares_its_results_and_shows_the_page(page, runs_link):
    from playwright.sync_api import expect

    # MLflow's assistant panel would have the server look for language models on this machine.
    page.route("**/mlflow/assistant/**", lambda route: route.abort())
    page.goto(runs_link)
    expect(page.get_by_role("gridcell", name="160", exact=True)).to_be_visible()  # its total time
    page.get_by_role("link", name=": sweep h100 bf16 4096x4096x4096").click()
    compare_link = page.get_by_role("link", name="Compare 2 results").get_attribute("href")

    page.get_by_role("tab", name="Artifacts").click()
    page.get_by_text("report.html").first.click()
    report = page.frame_locator("iframe")
    expect(report.get_by_role("heading", name="Failures")).to_be_in_viewport()
    report.get_by_role("button", name="All results").click()
    expect(report.get_by_role("heading", name="All results")).to_be_in_viewport()

    page.goto(urljoin(runs_link, compare_link))
    expect(page.get_by_text("Comparing 2 Runs")).to_be_visible()
    expect(page.locator("tr", has_text=re.compile(r"^backend\s*cublaslt\s*hopper"))).to_be_visible()
    expect(page.locator(".parcoords .axis-title")).to_have_text(["backend", "tflops"])


def test_a_port_in_use_is_refused_with_the_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [*UI, "--port", str(taken.getsockname()[1]), "--uri", str(tmp_path / "a.db")]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "--port" in done.stderr and "Traceback" not in done.stderr
