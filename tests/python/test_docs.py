"""The manual's links, and the source files that it names."""

import re

from harness import SOURCE

PAGES = [SOURCE / "README.md", SOURCE / "CHANGELOG.md", *sorted((SOURCE / "docs").rglob("*.md"))]


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose_of(page))]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{page.name}: {link}")
    assert len(links) > 100
    assert broken == []


def test_every_source_file_that_is_named_exists():
    named = {path for page in PAGES for path in re.findall(r"`(\w+/[\w/]+\.(?:cpp|h))`", prose_of(page))}
    assert len(named) > 20
    assert [path for path in sorted(named) if not (SOURCE / path).exists()] == []


def test_the_index_has_every_page():
    index = (SOURCE / "docs/README.md").read_text()
    pages = [str(page.relative_to(SOURCE / "docs")) for page in PAGES[2:] if page.name != "README.md"]
    assert [page for page in pages if f"]({page})" not in index] == []
