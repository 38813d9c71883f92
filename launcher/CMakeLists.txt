find_package(Boost REQUIRED CONFIG COMPONENTS program_options)
find_package(MPI REQUIRED COMPONENTS C)

ballast_library(launcher_common common)
target_link_libraries(ballast_launcher_common PUBLIC ballast_slurm PRIVATE ballast_model Boost::program_options)

# All but the programs' mains, so that tests can link it.
ballast_sources(sources . advise growth helper report submit supervisor)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(ballast_launcher STATIC ${sources})
ballast_defaults(ballast_launcher)
target_link_libraries(ballast_launcher PUBLIC ballast_launcher_common ballast_plan)
set_source_files_properties(supervisor/starter.cpp PROPERTIES COMPILE_DEFINITIONS BALLAST_MPIRUN="${MPIEXEC_EXECUTABLE}")
set_source_files_properties(submit/draft.cpp PROPERTIES COMPILE_DEFINITIONS BALLAST_HAS_CUDA=$<BOOL:${BALLAST_CUDA}>)

function(ballast_program name folder library)
  add_executable(${name} ${ARGN})
  ballast_defaults(${name})
  target_link_libraries(${name} PRIVATE ballast_launcher_common ${library})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
endfunction()

# Objects of their own, so that the tests can link the same program with their stand-ins for CUDA.
add_library(ballast_rank_main OBJECT rank/main.cpp rank/heartbeat.cpp rank/inference.cpp)
ballast_defaults(ballast_rank_main)
target_link_libraries(ballast_rank_main PUBLIC ballast_launcher_common ballast_trainer)
ballast_program(ballast-rank libexec/ballast ballast_trainer $<TARGET_OBJECTS:ballast_rank_main>)
ballast_program(ballast-helper libexec/ballast ballast_launcher helper/main.cpp)
ballast_program(ballast bin ballast_launcher main.cpp)
ballast_describe_build(${CMAKE_CURRENT_BINARY_DIR}/version.inc)
target_include_directories(ballast PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(ballast ballast-helper ballast-rank)
