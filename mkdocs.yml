site_name: aioze
site_description: An asyncio-native GPU runtime for Python, built on Level Zero
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/site_hooks.py]
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight: {noclasses: true}
not_in_nav: /source/
validation:
  anchors: warn
  unrecognized_links: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [docs/mirrored.py]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
