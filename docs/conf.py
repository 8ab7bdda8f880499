"""Builds the pages and the API reference as a site: `sphinx-build docs site`."""

from importlib.metadata import version as installed_version

project = "vmp"
release = installed_version("vmp-inference")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.viewcode"]
myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3

default_role = "literal"  # docstrings mark code with single backticks
autodoc_default_options = {"members": True, "undoc-members": True, "member-order": "bysource"}
autodoc_typehints = "none"

html_theme_options = {"page_width": "1200px", "body_max_width": "none"}
html_show_copyright = False
