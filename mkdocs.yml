site_name: actcache
site_description: Activation probes that watch an LLM as it generates
strict: true
use_directory_urls: false  # so that site/ can be read from the disk
exclude_docs: "*.py"

nav:
  - index.md
  - Jobs:
      - tutorial.md
      - guard.md
      - reports.md
      - labels.md
      - serving.md
      - thresholds.md
      - monitor.md
      - training.md
      - studies.md
  - Concepts:
      - method.md
      - data.md
      - rendering.md
      - models.md
      - store.md
      - scaling.md
      - results.md
      - performance.md
  - Reference:
      - commands.md
      - python.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/field_comments.py]
            heading_level: 3
            inherited_members: true
            separate_signature: true
            line_length: 90
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
