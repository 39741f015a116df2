# The tools are those of the environment that `make` sets up, so a commit is checked as CI checks it.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff and mypy
        entry: make lint
        language: system
        files: \.(py|toml)$
        pass_filenames: false
