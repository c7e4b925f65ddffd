# The hooks use the project's own environment, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: format
        name: ruff
        entry: make format
        language: system
        types: [python]
        pass_filenames: false
      - id: lint
        name: types and imports
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
      - id: no-runs
        name: no checkpoints
        entry: Checkpoints do not belong in git. To keep a study's report, export it with the report command.
        language: fail
        files: \.ckpt$
