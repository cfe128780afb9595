# The tools that Solder is compared with, and the exporters of the models it is compared on.
name: solder-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.11.*
  - pytorch 2.14.* cpu*
  - onnx 1.22.*
  - onnxruntime 1.26.* *cpu*
  - transformers 5.*
  - onnxslim
  - onnxscript
  - matplotlib-base
