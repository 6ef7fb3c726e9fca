site_name: mpirl
site_dir: build/site
theme: readthedocs
hooks: [docs/tools/outside_pages.py]
exclude_docs: tools/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: README.md
  - tutorial.md
  - concepts.md
  - Train:
      - training.md
      - environments.md
      - not-learning.md
      - objects.md
      - object-tasks.md
      - data.md
      - on-policy.md
      - meta.md
      - from-baselines.md
      - from-stable-baselines3.md
      - resuming.md
      - clusters.md
      - sweeps.md
  - Extend:
      - change-an-algorithm.md
      - networks.md
  - Use the result:
      - plots.md
      - policies.md
  - Reference:
      - settings.md
      - logging.md
      - api.md
      - performance.md
  - Develop:
      - architecture.md
      - CONTRIBUTING.md
