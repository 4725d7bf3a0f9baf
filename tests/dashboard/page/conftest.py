"""One Chromium and one server for all these tests, which put their runs in `root`.

They are all marked `isolated`, since Chromium looks up its maker's hosts whenever it starts.
"""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard import folders
from tests.waiting import unavailable


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    folders.make(root / "first", steps=5)
    folders.make(root / "second <i>", steps=3, seed=7, **{"rollout/truncated": 0.9, "reward/mean": 0.77})
    return root


@pytest.fixture(scope="package")  # and no longer, since Playwright keeps an event loop running
def browser(root):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("needs Chromium")
    expect.set_options(timeout=30_000)
    with folders.serving(root) as url, sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium)
        yield launched.new_context(base_url=url, viewport={"width": 1300, "height": 900}), url


@pytest.fixture
def page(browser):
    """No script may fail, break the Content-Security-Policy or ask another server."""
    context, url = browser
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: request.url.startswith(url) or errors.append(request.url))
    yield page
    page.close()
    assert errors == []
