# What building Solder needs. `./dev` creates this environment on first use.
name: solder
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx 14.*
  - sysroot_linux-64 2.28.* # The oldest glibc that the packages run on.
  - cmake >=3.28
  - ninja
  - ccache
  - libonnx 1.22.*
  - libprotobuf 7.35.*
  - onnxruntime-cpp 1.24.* *cpu* # The second judge.
  - libhwy 1.4.*
  - onednn 3.13.* omp*
  - libzip 1.*
  - zlib
  - simdutf 8.*
  - cli11 2.*
  - mimalloc 3.*
  - nlohmann_json 3.*
  - openmpi 5.*
  - dlpack 1.*
  - python 3.11.*
  - pip
