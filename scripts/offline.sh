#!/usr/bin/env bash
# usage: offline.sh pack PYTHON_VERSION   writes outputs/ballast-offline.tar.xz; needs a network
#        offline.sh run [build]           in the unpacked folder: builds, and unless `build`, tests and benchmarks
# The second needs only CUDA 13, CMake, a C++20 compiler, and a python3 that has PyPI's PyTorch 2.11.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
limit_bytes=60000000

# Copies the files, the links that lead to them, and the environment's libraries that they need.
copy_with_libraries() {
  local environment=$1 target=$2 file real
  shift 2
  for file in "$@" $(ldd "$@" 2>/dev/null | awk -v inside="$environment" 'index($3, inside) == 1 { print $3 }' | sort -u); do
    real=$(realpath "$file")
    [[ $real == "$environment"/bin/* ]] && folder=bin || folder=lib
    cp --no-clobber "$real" "$target/$folder/" || true
    [[ -e $target/$folder/${file##*/} ]] || ln -s "${real##*/}" "$target/$folder/${file##*/}"
  done
}

pack() {
  local python_version=$1 prefix environment stage kit name
  prefix=$(realpath -m "${BALLAST_PREFIX:-$root/.ballast}")
  environment=$prefix/env-cpu
  [[ -d $environment && -d $prefix/env-dev ]] || BALLAST_BUILD=cpu "$root/run" test --version >/dev/null
  stage=$(mktemp -d)
  # shellcheck disable=SC2064  # the path is wanted as it is now
  trap "rm -rf '$stage'" EXIT
  kit=$stage/ballast-offline/kit
  mkdir -p "$kit"/{bin,include,lib/cmake,lib/pkgconfig,share} "$root/outputs"
  git -C "$root" ls-files -z | tar -C "$root" --null -T - -cf - | tar -C "$kit/.." -xf -

  cd "$environment"
  cp -rL include/{boost,curl,fmt,gmock,gtest,highfive,hwy,nlohmann,openssl,spdlog,yaml-cpp} \
    include/{H5*,hdf5*,mpi*,pcre2*,simdjson,utf8proc,xxh*}.h "$kit/include/"
  rm -r "$kit"/include/boost/{asio,beast,compute,geometry,graph,hana,log,math,multiprecision,phoenix,qvm,spirit,typeof}
  for name in lib/cmake/{Boost,boost_{headers,program_options,context,container}-,fmt,GTest,hwy,simdjson,spdlog,yaml-cpp}* \
    {lib,share}/cmake/{HighFive,nlohmann_json} share/{HighFive,openmpi,pmix,prte}; do
    [[ -e $name ]] && cp -rL --parents "$name" "$kit/"
  done
  for name in libpcre2-8 libutf8proc libxxhash; do
    sed "s|$environment|\${pcfiledir}/../..|g" "lib/pkgconfig/$name.pc" >"$kit/lib/pkgconfig/$name.pc"
  done
  copy_with_libraries "$environment" "$kit" "$environment"/bin/{mpirun,prterun,prted,pkg-config.bin} \
    "$environment"/lib/lib{boost_{program_options,context,container},crypto,curl,fmt,gmock*,gtest*,hdf5,hwy*}.so* \
    "$environment"/lib/lib{mpi,pcre2-8,simdjson,spdlog,stdc++,utf8proc,xxhash,yaml-cpp}.so*
  find "$kit/lib" -type f -name '*.so*' -exec strip --strip-unneeded {} +

  # The oracle of the tests, less PyTorch.
  local pip=("$prefix/env-dev/bin/python" -m pip install --quiet --no-compile --root-user-action=ignore --target
    "$kit/python" --python-version "$python_version" --only-binary :all: --no-warn-conflicts)
  "${pip[@]}" 'transformers==5.17.*' h5py psutil pytest pytest-xdist
  "${pip[@]}" --no-deps 'peft==0.18.*' accelerate
  rm -rf "$kit"/python/{bin,hf_xet*} "$kit"/python/numpy/*/tests

  tar -C "$stage" -c ballast-offline | xz -T0 -6 >"$root/outputs/ballast-offline.tar.xz"
  local size
  size=$(stat -c %s "$root/outputs/ballast-offline.tar.xz")
  echo "outputs/ballast-offline.tar.xz: $size bytes"
  ((size < limit_bytes))
}

run() {
  local kit=$root/kit python torch nccl
  python=$(command -v python3)
  torch=$("$python" -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')
  nccl=$torch/../nvidia/nccl
  export PATH=$root/build/bin:$kit/bin:$PATH PYTHONPATH=$kit/python BALLAST_BUILD_DIR=$root/build
  export OPAL_PREFIX=$kit PRTE_PREFIX=$kit PMIX_PREFIX=$kit OMPI_PRTERUN=$kit/bin/prterun
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 PMIX_MCA_pcompress_base_silence_warning=1
  cmake -S "$root" -B "$root/build" --log-level=WARNING -DBALLAST_CUDA=ON -DCMAKE_CXX_FLAGS_RELEASE='-O2 -DNDEBUG' \
    -DTORCH_CUDA_ARCH_LIST='8.0;9.0+PTX' -DCMAKE_PREFIX_PATH="$kit;$torch;$nccl" -DBALLAST_TEST_PYTHON="$python" \
    -DPKG_CONFIG_EXECUTABLE="$kit/bin/pkg-config.bin" -DCMAKE_BUILD_RPATH="$kit/lib;$nccl/lib" \
    -DCMAKE_EXE_LINKER_FLAGS="-L$kit/lib -Wl,--as-needed,--disable-new-dtags,--allow-shlib-undefined" \
    -DMPI_C_HEADER_DIR="$kit/include" -DMPI_C_LIB_NAMES=mpi -DMPI_mpi_LIBRARY="$kit/lib/libmpi.so" \
    -DHDF5_ROOT="$kit" -DHDF5_NO_FIND_PACKAGE_CONFIG_FILE=ON -DCURL_NO_CURL_CMAKE=ON
  cmake --build "$root/build" --parallel "${BALLAST_JOBS:-$(nproc)}" --target ballast kernels_tests faulty_disk
  [[ ${1:-} == build ]] && return
  local status=0
  cd "$root"
  ballast doctor || status=1
  ctest --test-dir build -L gpu --output-on-failure || status=1
  "$python" -m bench gpu || status=1
  return "$status"
}

case ${1:-} in
pack) pack "${2:?give the Python version of the GPU machine, such as 3.12}" ;;
run) run "${2:-}" ;;
*)
  sed -n '2,4s/^# //p' "${BASH_SOURCE[0]}" >&2
  exit 2
  ;;
esac
