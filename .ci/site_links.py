"""Fails if a built site has a dead local link, or its API reference lacks a public name: `site_links.py SITE`."""

import inspect
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit

import vmp
import vmp.extend
import vmp.testing


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.anchors, self.links = {""}, set()
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        for name, value in attributes:
            if name == "id":
                self.anchors.add(value)
            elif name in ("href", "src", "action"):
                self.links.add(value)


def dead_links(pages):
    for path, page in pages.items():
        for link in (link for link in map(urlsplit, page.links) if not link.scheme and not link.netloc):
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or (target in pages and unquote(link.fragment) not in pages[target].anchors):
                yield f"{path.name}: {link.geturl()} leads nowhere"


def unlisted_names(reference):
    """A name that two modules share is listed once."""
    modules = (vmp, vmp.models, vmp.schedules, vmp.families, vmp.viz, vmp.extend, vmp.testing)
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    listed = [member for name, member in public.items() if name in reference.anchors]
    for name, member in public.items():
        if (inspect.isclass(member) or inspect.isfunction(member)) and not any(member is other for other in listed):
            yield f"the API reference lacks {name}"


site = Path(sys.argv[1]).resolve()
pages = {path: Page(path) for path in site.rglob("*.html")}
sys.exit("\n".join([*dead_links(pages), *unlisted_names(pages[site / "api.html"])]) or None)
