"""Reads a page as a real browser does."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest


class Page(HTMLParser):
    """The document that Chromium makes of a file."""

    def __init__(self, path):
        if not shutil.which("chromium"):
            (pytest.fail if os.environ.get("CI") and os.geteuid() == 0 else pytest.skip)("needs chromium")
        super().__init__()
        self.elements, self.text = [], ""
        options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={path.parent}/browser"]
        options += ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        words = ["chromium", *options, "--dump-dom", path.as_uri()]
        self.feed(subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag, kind=None):
        return [found for name, found in self.elements if name == tag and kind in (None, found.get("class"))]
