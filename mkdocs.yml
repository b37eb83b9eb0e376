site_name: lightning_robust
site_description: Find the class or group that a PyTorch model fails, fix it, and prove the gain.
site_dir: build/site
# The pages then also open straight from the disk.
use_directory_urls: false
strict: true
exclude_docs: _site/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2
      # Anchors as GitHub makes them, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

hooks:
  - docs/_site/pages.py
  - docs/_site/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/_site/docstrings.py]
            docstring_options: {warnings: false}
            docstring_section_style: list
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - notebooks/repair_your_classifier.md
      - notebooks/private_text_model.md
      - notebooks/sam_in_your_project.md
      - notebooks/compare_your_loss.md
      - notebooks/long_tail.md
      - notebooks/long_tail_under_attack.md
      - notebooks/corruption_and_groups.md
      - notebooks/private_training.md
      - notebooks/deployment_shift.md
  - Guides:
      - Find and fix a weakness: [repair.md, audit.md, slices.md, metrics.md]
      - Rare classes: [methods/car.md, long-tail-baselines.md]
      - Attacks: [attacks.md, methods/mcat.md, adversarial-baselines.md]
      - Corruptions: [corruptions.md, methods/fairsam.md]
      - Privacy: [methods/dpsgd.md, privacy.md]
      - Shifts: [methods/pmh.md, nuisance.md, methods/dpo.md]
      - Data: [own-data.md, tables.md, text-audio-masks.md, data.md, demographic-datasets.md]
      - Models: [own-project.md, tasks.md, models.md, hugging-face.md]
      - Run and ship: [cli.md, compare.md, distributed.md, export.md]
      - troubleshooting.md
  - Results: [results.md, benchmarks.md]
  # docs/_site/reference.py adds the generated pages.
  - Reference: [reference.md, stored-files.md, glossary.md]
  - Project: [changelog.md, compatibility.md, contributing.md, architecture.md]
