find_package(Boost REQUIRED CONFIG COMPONENTS program_options)

add_library(ballast_command_line STATIC command_line.cpp)
ballast_defaults(ballast_command_line)
target_link_libraries(ballast_command_line PUBLIC ballast_io PRIVATE Boost::program_options)

add_executable(ballast-rank rank/main.cpp)
ballast_defaults(ballast-rank)
target_link_libraries(ballast-rank PRIVATE ballast_command_line ballast_trainer)
set_target_properties(ballast-rank PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/libexec/ballast)

add_executable(ballast main.cpp commands.cpp)
ballast_defaults(ballast)
target_compile_definitions(ballast PRIVATE BALLAST_VERSION="${PROJECT_VERSION}")
target_link_libraries(ballast PRIVATE ballast_checkpoint ballast_command_line ballast_plan)
set_target_properties(ballast PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_dependencies(ballast ballast-rank)
