# The model and the plan link none of LibTorch, MPI or CUDA, so that `ballast` can use them on a login node.
ballast_library(model families layers model)
target_link_libraries(ballast_model PUBLIC ballast_io)
ballast_library(plan plan)
target_link_libraries(ballast_plan PUBLIC ballast_checkpoint PRIVATE ballast_slurm ${CMAKE_DL_LIBS})
# What a rank's libraries take on a CPU. With a tiny model they measure 390 and 165 MiB.
if(BALLAST_CUDA)
  string(REPLACE ";" " " gpu_architectures "${TORCH_CUDA_ARCH_LIST}")
endif()
set_source_files_properties(plan/hardware.cpp PROPERTIES COMPILE_DEFINITIONS BALLAST_GPU_ARCHITECTURES="${gpu_architectures}")
set_source_files_properties(plan/buffers.cpp PROPERTIES COMPILE_DEFINITIONS
                                                        BALLAST_PROCESS_MEBIBYTES=$<IF:$<BOOL:${BALLAST_CUDA}>,512,256>)

find_library(aio_library aio REQUIRED)
find_package(hwy REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)

ballast_library(kernels kernels kernels/gpu)
target_link_libraries(ballast_kernels PUBLIC ballast_plan PRIVATE hwy::hwy OpenMP::OpenMP_CXX torch)

# The devices and the communicators, which CUDA's code joins.
if(BALLAST_CUDA)
  ballast_library(device device comm cuda)
  # As a shared library, the kernels can be rebuilt with nvcc alone, on a machine that has nothing else of the build.
  option(BALLAST_SHARED_KERNELS "Build the GPU's kernels as a shared library" OFF)
  file(GLOB kernels CONFIGURE_DEPENDS cuda/kernels/*.cu)
  if(BALLAST_SHARED_KERNELS)
    add_library(ballast_cuda_kernels SHARED ${kernels})
  else()
    add_library(ballast_cuda_kernels STATIC ${kernels})
  endif()
  ballast_defaults(ballast_cuda_kernels)
  target_link_libraries(ballast_cuda_kernels PRIVATE CUDA::cudart)
  target_compile_options(ballast_cuda_kernels PRIVATE --expt-relaxed-constexpr -Wno-deprecated-gpu-targets)
  target_link_libraries(ballast_device PRIVATE ballast_cuda_kernels ballast_cuda_libraries torch)
else()
  ballast_library(device device comm no_cuda)
endif()
target_link_libraries(ballast_device PUBLIC ballast_kernels PRIVATE MPI::MPI_C ${aio_library})
target_compile_definitions(ballast_device PRIVATE OMPI_SKIP_MPICXX)

ballast_library(doctor doctor)
target_link_libraries(ballast_doctor PUBLIC ballast_device PRIVATE torch)

ballast_library(trainer . inference optim preference profile saving shard step)
target_link_libraries(ballast_trainer PUBLIC ballast_doctor)
