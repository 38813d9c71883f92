# What every Ballast target has in common.
function(ballast_defaults target)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  set(warnings -Wall -Wextra -Wpedantic -Wshadow -Wnon-virtual-dtor -Wno-missing-field-initializers)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")
endfunction()

# Sets `variable` to the sources in the given folders, which are relative to the current one.
function(ballast_sources variable)
  list(TRANSFORM ARGN APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# The static library ballast_NAME, from the sources in the given folders.
function(ballast_library name)
  ballast_sources(sources ${ARGN})
  add_library(ballast_${name} STATIC ${sources})
  ballast_defaults(ballast_${name})
endfunction()
