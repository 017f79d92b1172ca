# Python for the benchmarks and their plot.
channels: [conda-forge]
dependencies:
  - python=3.11
  - matplotlib-base=3.11.2
