find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(sandpool_client STATIC client.cpp folders.cpp forward.cpp git.cpp git_config.cpp git_index.cpp history.cpp
                                   repository.cpp selection.cpp workspace.cpp)
target_link_libraries(sandpool_client PUBLIC sandpool_protocol sandpool_system PRIVATE archive xxhash)

add_library(sandpool_output STATIC cli/output.cpp)
target_link_libraries(sandpool_output PUBLIC sandpool_protocol PRIVATE nlohmann_json::nlohmann_json)

add_executable(sandpool cli/checkpoints.cpp cli/commands.cpp cli/copy.cpp cli/diff.cpp cli/doctor.cpp
                        cli/images.cpp cli/interaction.cpp cli/main.cpp cli/node.cpp cli/prometheus.cpp
                        cli/shell.cpp cli/stats.cpp cli/templates.cpp)
# The shared libarchive brings libraries that would slow every start.
target_link_options(sandpool PRIVATE -Wl,--as-needed)
target_link_libraries(sandpool PRIVATE sandpool_client -l:libarchive.a sandpool_output sandpool_settings CLI11::CLI11
                                       nlohmann_json::nlohmann_json)
