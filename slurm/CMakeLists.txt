ballast_library(slurm .)
target_link_libraries(ballast_slurm PUBLIC ballast_io)
