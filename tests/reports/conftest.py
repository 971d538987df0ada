import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    """Chromium, which can reach only the loopback address."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("Chromium is not installed")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=offline_flags)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1700, "height": 1000}) as page:
        page.set_default_timeout(60_000)
        yield page
