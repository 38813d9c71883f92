# The linters, and the Python libraries that the tests hold Ballast to. Ballast itself uses none of it.
name: ballast-dev
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.10.0=cpu_mkl*
  - transformers=5.17
  - accelerate=1
  - h5py=3.16
  - jinja2=3.1
  - pyarrow=24
  - sentencepiece=0.2
  - protobuf=6
  - tensorboard=2
  - pytest=9.1
  - pytest-xdist=3
  - clang-tools=22.1.0
  - clang-22=22.1.0  # clang-tidy finds stddef.h here
  - ruff=0.16
  - mypy=1.20
  - shellcheck=0.11
  - pip
  - pip:
      - peft==0.22.0  # conda-forge has only releases from before the layout of experts' adapters changed
      - bitsandbytes==0.49.2  # conda-forge has it only with CUDA
      - trl==1.14.1  # the release that Axolotl 0.21 trains preferences with
      - datasets==5.2.0
