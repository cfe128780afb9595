# What the Python module and its wheels need beyond environment.yml.
name: solder
channels:
  - conda-forge
  - nodefaults
dependencies:
  - nanobind 2.12.*
  - wheel
  - patchelf
  - auditwheel 6.*
