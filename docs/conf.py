"""Builds the pages and the API reference as a site: `sphinx-build docs site`."""

import re

import vmp

project = "vmp"
release = vmp.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

napoleon_google_docstring = False
napoleon_use_param = napoleon_use_rtype = False  # a type such as "array (nodes, states)" names no Python object
napoleon_custom_sections = [("Attributes", "params_style")]

default_role = "literal"  # docstrings mark code with single backticks
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_typehints = "none"

# On a screen no wider than the page, the theme moves the navigation and search to the foot. Code has 120 columns.
html_theme_options = {"page_width": "1200px", "body_max_width": "none", "code_font_size": "0.72em"}
html_show_copyright = False


def _keep_stars(app, what, name, member, options, lines):
    """Docstrings write shapes as (*plates, *value), which is not emphasis."""
    code = r"(`[^`]*`|^\s*(?:>>>|\.\.\.) .*)"
    lines[:] = [re.sub(code + "|[*|]", lambda found: found[1] or "\\" + found[0], line) for line in lines]


def _drop_back_links(app, page, template, context, tree):
    """A source page links back under one module's name, which is wrong for a name that another module exports."""
    if page.startswith("_modules/"):
        context["body"] = re.sub(r'<a class="viewcode-back".*?</a>\n?', "", context["body"])


def setup(app):
    app.connect("html-page-context", _drop_back_links)
    app.connect("autodoc-process-docstring", _keep_stars, priority=100)  # before Napoleon adds markup of its own
