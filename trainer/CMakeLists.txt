# The plan links none of LibTorch, MPI or CUDA, so that `ballast` can use it on a login node.
ballast_library(plan plan)
target_link_libraries(ballast_plan PUBLIC ballast_checkpoint)

find_package(hwy REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Torch REQUIRED)

ballast_library(kernels kernels)
target_link_libraries(ballast_kernels PUBLIC ballast_io PRIVATE hwy::hwy OpenMP::OpenMP_CXX torch)

ballast_library(device device)
target_link_libraries(ballast_device PUBLIC ballast_kernels ballast_plan)

ballast_library(comm comm)
target_link_libraries(ballast_comm PUBLIC ballast_device PRIVATE MPI::MPI_C)
target_compile_definitions(ballast_comm PRIVATE OMPI_SKIP_MPICXX)

ballast_library(trainer . model optim shard)
target_link_libraries(ballast_trainer PUBLIC ballast_checkpoint ballast_comm)
