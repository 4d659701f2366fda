site_name: pyfmrt
site_description: Click prediction with factorization machines, for ad servers
site_dir: build/site
strict: true
use_directory_urls: false  # so that the pages also open from disk

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site fetches nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey, accent: blue}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey, accent: blue}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks:
  - tools/docs_sources.py

plugins:
  - search
  - mkdocstrings

nav:
  - Start:
      - index.md

  - Background:
      - performance.md
      - architecture.md
