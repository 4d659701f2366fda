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
  palette: {primary: blue grey, accent: blue}

extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

hooks:
  - tools/docs_sources.py
  - tools/docs_reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [tools/docs_reference.py]
            docstring_style: null
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Contents: index.md
      - start/install.md
      - start/first-model.md
      - start/embedding.md
      - start/from-vowpal-wabbit.md
      - start/from-libffm.md
      - start/from-xlearn.md
  - Tasks:
      - tasks/reading-logs.md
      - tasks/training.md
      - tasks/evaluating.md
      - tasks/tuning.md
      - tasks/fast-scoring.md
      - tasks/changing-fields.md
      - tasks/privacy.md
      - tasks/converting.md
      - tasks/integrations.md
      - tasks/recommending.md
      - tasks/c-go-java.md
  - Operate:
      - operate/serving.md
      - operate/own-server.md
      - operate/conversions.md
      - operate/retraining.md
      - operate/rollback.md
      - operate/many-hosts.md
      - operate/monitoring.md
      - operate/erasure.md
      - operate/walk-through.md

  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/http.md
      - reference/c-library.md
      - reference/log-formats.md
      - reference/other-models.md
      - reference/combinations.md
      - reference/limits.md
      - reference/platforms.md
      - reference/file-formats.md
      - reference/runtime-formats.md
  - Background:
      - background/learning.md
      - background/runtime.md
      - background/switching.md
      - background/privacy.md
      - background/recommending.md
      - background/distributed.md
      - performance.md
      - architecture.md
