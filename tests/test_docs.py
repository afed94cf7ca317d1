import re
import runpy

import pytest

from tests.support.ranks import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]


def test_the_settings_page_is_what_its_script_writes():
    script = runpy.run_path(ROOT / "scripts/settings_page.py")
    assert script["PAGE"].read_text() == script["page"](), "run scripts/settings_page.py"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_and_source_file_that_a_page_names_exists(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
    for name in re.findall(r"`(\w+/[\w/]+\.(?:py|sh))`", text):
        assert (ROOT / name).exists() or (ROOT / "p2p" / name).exists(), name
