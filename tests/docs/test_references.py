"""What the text of the manual names must exist: commands, flags, links and anchors."""

import re
from urllib.parse import urlsplit

import click
import pytest
from docs.manual import PAGES, ROOT, Page

from onnx_autodiff.cli.main import autodiff

FLAG = re.compile(r"(?<!\S)(--?[a-z][a-z-]*)(?: ([a-z|]+)(?!\S))?")
COMMANDS = autodiff.commands


def flags_of(*commands):
    """Each flag's parameter, by all its spellings."""
    parameters = [parameter for x in commands for parameter in x.get_params(click.Context(x))]
    return {name: x for x in parameters if isinstance(x, click.Option) for name in x.opts}


def flags_allowed_in(span):
    """None where the span is not about this command."""
    match span.split():
        case ["autodiff", command, *_] | [command, _, *_] if command in COMMANDS:
            return flags_of(COMMANDS[command])
        case ["autodiff", first, *_]:
            assert first in ("MODEL", "[compile]") or first.endswith(".onnx"), f"`{span}` names no command"
            return flags_of(COMMANDS["compile"])
        case [flag, *_] if re.fullmatch(r"--[a-z-]+|-[a-z]", flag):
            return flags_of(autodiff, *COMMANDS.values())
    return None


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_commands_flags_and_their_choices_exist(page):
    for span in page.spans:
        if (allowed := flags_allowed_in(span)) is None:
            continue
        for flag, value in FLAG.findall(span):
            assert flag in allowed, f"`{span}` has an unknown flag"
            if value and isinstance(kind := allowed[flag].type, click.Choice):
                assert set(value.split("|")) <= set(kind.choices), f"`{span}` has an unknown choice"


def test_every_flag_is_in_the_manual():
    named = {flag for page in PAGES for span in page.spans for flag, _ in FLAG.findall(span)}
    parameters = flags_of(autodiff, *COMMANDS.values()).values()
    assert not [parameter.opts for parameter in parameters if named.isdisjoint(parameter.opts)]


def local_links(page):
    """Each link within the project, as a path and an anchor."""
    links = [link for link in map(urlsplit, page.links) if not link.scheme]
    return [((page.path.parent / x.path).resolve() if x.path else page.path, x.fragment) for x in links]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_and_anchors_resolve(page):
    for path, anchor in local_links(page):
        assert path.is_relative_to(ROOT)
        assert path.exists()
        assert not anchor or anchor in Page(path).anchors


def test_the_readme_links_to_every_page():
    readme = Page(ROOT / "README.md")
    assert {page.path for page in PAGES} <= {readme.path, *(path for path, _ in local_links(readme))}
