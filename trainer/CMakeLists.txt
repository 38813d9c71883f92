find_package(hwy REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Torch REQUIRED)

ballast_library(kernels kernels)
target_link_libraries(ballast_kernels PUBLIC ballast_io PRIVATE hwy::hwy OpenMP::OpenMP_CXX torch)

ballast_library(plan plan)
target_link_libraries(ballast_plan PUBLIC ballast_io)
