# What tests and linters need beyond environment.yml. `./dev test` and `./dev lint` add it.
name: solder
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gtest 1.*
  - clang-format 22.*
  - clang-tools 22.* # Earlier ones also check the system headers, at twice the time.
  - clang-22 # Has the built-in headers that clang-tidy needs.
  - onnx 1.22.*
  - onnxruntime 1.26.* *cpu*
  - pytest
  - selenium
  - ruff 0.16.*
  - mypy 2.*
