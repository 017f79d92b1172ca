# The linters and formatters.
channels: [conda-forge]
dependencies:
  - python=3.11
  - clang-tools=22.1.0
  - clang=22.1.0
  - buildifier=8.5.1
  - buf=1.66.0
  - ruff=0.16.9
  - mypy=2.3.0
