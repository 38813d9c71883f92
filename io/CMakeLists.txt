find_package(Boost 1.81 CONFIG REQUIRED)
find_package(CURL REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(simdjson REQUIRED)
find_package(spdlog REQUIRED)
find_package(Threads REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(TEXT_LIBRARIES REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc libxxhash)

ballast_library(io . config data hub jinja model tokenizer)
target_link_libraries(ballast_io
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE Boost::headers CURL::libcurl OpenSSL::Crypto PkgConfig::TEXT_LIBRARIES simdjson::simdjson spdlog::spdlog
          yaml-cpp::yaml-cpp)
