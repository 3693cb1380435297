"""Measure the size of an HTML report, and time its loading and filters in headless Chromium.

Usage: python benchmarks/report_page.py report.html. Requires `pip install playwright`, and `chromium` on PATH.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

ACTIONS = {
    "filter": lambda page: page.select_option("#change", index=1),
    "next page": lambda page: page.evaluate("document.getElementById('next').click()"),
    "search": lambda page: page.fill("#search", "man"),
}


def main(path: Path) -> None:
    print(f"{path.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(300_000)
        page.on("pageerror", lambda error: print("Error:", error))
        devtools = page.context.new_cdp_session(page)
        # Thread time does not depend on the machine's load.
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        previous_seconds = 0.0
        for name, action in {"load": lambda page: page.goto(path.resolve().as_uri()), **ACTIONS}.items():
            action(page)
            page.evaluate("new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))")
            metrics = {entry["name"]: entry["value"] for entry in devtools.send("Performance.getMetrics")["metrics"]}
            seconds, previous_seconds = metrics["TaskDuration"] - previous_seconds, metrics["TaskDuration"]
            print(f"{name}: {seconds:.3f} s of main-thread CPU time, {page.inner_text('#status')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
