# Needs only the standard library, so the static agent can use it.
add_library(sandpool_core STATIC accounts.cpp address.cpp error.cpp fd.cpp ids.cpp ignores.cpp latencies.cpp paths.cpp
                                 text.cpp units.cpp)
target_compile_definitions(sandpool_core PUBLIC SANDPOOL_VERSION="${PROJECT_VERSION}")

find_package(spdlog REQUIRED)
find_package(tomlplusplus REQUIRED)
find_package(nlohmann_json REQUIRED)
add_library(sandpool_settings STATIC audit.cpp config.cpp log.cpp network_policy.cpp template_file.cpp)
target_link_libraries(sandpool_settings PUBLIC sandpool_core
                      PRIVATE spdlog::spdlog tomlplusplus::tomlplusplus nlohmann_json::nlohmann_json)
