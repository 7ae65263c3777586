"""The manual cannot drift from the code."""

import re

import msgspec
import pytest

from headrace.bridge.settings import Settings
from support.servers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def settings_table():
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for field in msgspec.structs.fields(Settings):
        default = "" if field.default in (None, (), {}, msgspec.NODEFAULT) else f"`{field.default}`"
        rows.append(f"| `{field.name}` | {default} | {field.type.__metadata__[-1].description} |")
    return "\n".join(rows)


def test_the_settings_page_matches_the_code():
    assert settings_table() in (REPOSITORY / "docs" / "settings.md").read_text(), settings_table()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
