# The headers of the oldest Python that the abi3 wheel is for.
name: solder-abi3
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.12.*
