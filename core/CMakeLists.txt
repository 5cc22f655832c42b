# Needs only the standard library, so the static agent can use it.
add_folder(core)
target_compile_definitions(sandpool_core PUBLIC SANDPOOL_VERSION="${PROJECT_VERSION}")

find_package(spdlog REQUIRED)
sources_in(sources logs)
add_library(sandpool_logs STATIC ${sources})
target_link_libraries(sandpool_logs PUBLIC sandpool_core PRIVATE spdlog::spdlog nlohmann_json::nlohmann_json)
