# What Ballast builds and runs with on a CPU.
name: ballast
channels:
  - conda-forge
  - nodefaults
dependencies:
  - gxx_linux-64=14.4
  - sysroot_linux-64=2.28  # runs on RHEL 8 and its kin, as many clusters do
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - pkg-config=0.29
  - libtorch=2.10.0=cpu_mkl*
  - openmpi=5.0
  - hdf5=1.14.6=nompi*
  - highfive=3.2
  - xxhash=0.8
  - libhwy=1.4
  - libaio=0.3
  - libboost-devel=1.91
  - spdlog=1.17
  - fmt=12.1
  - yaml-cpp=0.8
  - nlohmann_json=3.12
  - simdjson=4.6
  - libparquet=24
  - zlib=1
  - zstd=1.5
  - libcurl=8
  - openssl=3
  - pcre2=10.47
  - libutf8proc=2.11
  - gtest=1.17
  - gmock=1.17
