# The interpreter of the environments that come from PyPI.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
