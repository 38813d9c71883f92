cmake_minimum_required(VERSION 3.25)
project(Ballast VERSION 0.1.0 LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(BALLAST_TESTS "Build the tests" ON)

include(cmake/targets.cmake)

add_subdirectory(io)
add_subdirectory(checkpoint)
add_subdirectory(trainer)
add_subdirectory(launcher)
if(BALLAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
