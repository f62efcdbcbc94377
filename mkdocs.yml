site_name: feedrate
site_description: Benchmark, tune, diagnose and replace PyTorch data loaders.
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Pages fetch nothing from elsewhere.
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            docstring_section_style: list
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]

nav:
  - Overview: index.md
  - quick-start.md
  - Measuring:
      - guides/gpu-waits.md
      - guides/tuning.md
      - guides/checking.md
      - guides/choosing-a-loader.md
      - guides/your-own-code.md
      - guides/ranking-parquet-and-tokens.md
      - guides/ranking-video-and-speech.md
  - Training:
      - guides/loader.md
      - guides/gpu.md
      - guides/images.md
      - guides/tables.md
      - guides/transforms.md
      - guides/labels.md
      - guides/layouts.md
      - guides/packs.md
      - guides/tokens.md
      - guides/speech.md
      - guides/video.md
      - guides/s3.md
      - guides/resuming.md
      - guides/frameworks.md
      - guides/ray.md
      - guides/troubleshooting.md
  - Extending:
      - guides/batch-source.md
      - guides/adding-a-format.md
      - guides/adding-a-peer.md
      - guides/adding-a-workload.md
      - contributing.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/stores.md
      - reference/peers.md
      - reference/scenarios.md
  - How it works:
      - explanation/method.md
      - explanation/auto.md
      - explanation/tuner.md
      - explanation/architecture.md
      - explanation/formats.md
  - results.md
