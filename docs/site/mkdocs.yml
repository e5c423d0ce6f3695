# From the project's root: mkdocs build -f docs/site/mkdocs.yml (or serve, to read it).
site_name: sgdx
docs_dir: ..
site_dir: ../../results/site
exclude_docs: /site/
strict: true
use_directory_urls: false
validation:
  anchors: warn
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - pages.py
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
            extensions: [docstrings.py]
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_source: false
