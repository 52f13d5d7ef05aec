site_name: pyrobnn
site_description: Bayesian neural networks for Pyro
site_dir: output/site
strict: true

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - Start:
      - tutorial.md
      - estimators.md
      - from-pyro.md
      - choosing-a-method.md
      - diagnostics.md
      - extending.md
  - Model:
      - models.md
      - programs.md
      - priors.md
      - likelihoods.md
      - sngp.md
      - transformers.md
      - selection.md
      - meta_learning.md
  - Fit:
      - fitting.md
      - svi.md
      - own-loop.md
      - guides.md
      - natural_gradient.md
      - mcmc.md
      - samplers.md
      - temperature.md
      - ensembles.md
      - laplace.md
      - pbp.md
      - pretrained.md
      - distributed.md
  - Use:
      - posteriors.md
      - evaluation.md
      - saving.md
      - serving.md
      - decisions.md
  - Reference:
      - api.md
      - methods.md
      - results.md
      - performance.md
      - native.md
      - limits.md
      - architecture.md
      - internals.md
