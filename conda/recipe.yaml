# For rattler-build; docs/install.md has the commands. The versions are those of environment.yml.
context:
  cuda: ${{ env.get("BALLAST_BUILD", default="cpu") == "cuda" }}

package:
  name: ballast
  version: 0.1.0

source:
  - if: env.exists("BALLAST_GIT_URL")
    then:
      git: ${{ env.get("BALLAST_GIT_URL", default="") }}
    else:
      path: ..

build:
  string: ${{ "cuda129" if cuda else "cpu" }}_h${{ hash }}
  script:
    - >-
      cmake -S . -B build -G Ninja $CMAKE_ARGS -DBALLAST_TESTS=OFF -DBALLAST_CUDA=${{ "ON" if cuda else "OFF" }}
      -DCMAKE_CXX_FLAGS_RELEASE="-O2 -DNDEBUG" -DMPIEXEC_EXECUTABLE="$PREFIX/bin/mpirun"
    - cmake --build build --parallel "$CPU_COUNT" --target install

requirements:
  build:
    - gxx_linux-64 14.4.*
    - sysroot_linux-64 2.28.*
    - cmake
    - ninja
    - pkg-config
    - if: cuda
      then: cuda-nvcc 12.9.*
  host:
    - libtorch 2.10.0.* ${{ "cuda129" if cuda else "cpu" }}_mkl*
    - openmpi 5.0.*
    - hdf5 1.14.6.* nompi*
    - highfive 3.2.*
    - xxhash 0.8.*
    - libhwy 1.4.*
    - libaio 0.3.*
    - libboost-devel 1.91.*
    - spdlog 1.17.*
    - fmt 12.1.*
    - yaml-cpp 0.8.*
    - nlohmann_json 3.12.*
    - simdjson 4.6.*
    - libarrow 24.*
    - libparquet 24.*
    - zlib 1.*
    - zstd 1.5.*
    - libcurl 8.*
    - openssl 3.*
    - pcre2 10.47.*
    - libutf8proc 2.11.*
    - if: cuda
      then: [cuda-version 12.9.*, cuda-cudart-dev, cuda-nvrtc-dev, libcublas-dev, libcusparse-dev, libcusolver-dev, nccl >=2.27]
  run:
    - libaio 0.3.*
    - libtorch 2.10.0.* ${{ "cuda129" if cuda else "cpu" }}_mkl*

tests:
  - script:
      - ballast --version
      - ballast doctor --device cpu

about:
  summary: Fine-tunes language models on Slurm or with mpirun, sharded in the manner of ZeRO-3
  license: Apache-2.0
  license_file: LICENSE
