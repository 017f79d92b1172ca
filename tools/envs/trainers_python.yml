# The interpreter of trainers.txt.
channels: [conda-forge]
dependencies:
  - python=3.12
  - pip
