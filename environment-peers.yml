# The tools that Solder is compared with, and the exporters of the models it is compared on.
# The tests of solder.torch run here too.
name: solder-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python 3.13.*
  - pytorch 2.14.* cpu*
  - pip
  - pip: # ONNX Runtime as its makers build it.
      - onnx==1.22.*
      - onnxruntime==1.26.*
      - onnxscript
      - onnxslim
      - transformers==5.*
      - peft
      - matplotlib
      - pytest
