import scpearson

project, release = "scpearson", scpearson.__version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "results", "**/.ipynb_checkpoints"]
html_theme = "furo"
html_show_copyright = False
autodoc_typehints = "none"
myst_heading_anchors = 3
nb_execution_mode = "off"  # The stored outputs come from real data. CI executes copies.
