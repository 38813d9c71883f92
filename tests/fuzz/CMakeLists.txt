# scripts/fuzz.sh builds these with a compiler of its own. This tells the linter how to read them.
ballast_sources(sources .)
add_library(fuzz_targets OBJECT EXCLUDE_FROM_ALL ${sources})
ballast_defaults(fuzz_targets)
target_link_libraries(fuzz_targets PRIVATE ballast_io)
