add_folder(client USES protocol system SUBFOLDERS workspace)
target_link_libraries(sandpool_client PRIVATE archive xxhash)
embed_texts(sandpool_client client/fetch_script.h kFetchScript python/src/sandpool/fetch.sh)

add_library(sandpool_output STATIC cli/output.cpp cli/status_line.cpp)
include_folders(sandpool_output PUBLIC client)
target_link_libraries(sandpool_output PUBLIC sandpool_protocol PRIVATE nlohmann_json::nlohmann_json)

sources_in(sources cli cli/parsing)
list(FILTER sources EXCLUDE REGEX "/(output|status_line)\\.cpp$")
add_executable(sandpool cli/main.cpp ${sources})
set_target_properties(sandpool PROPERTIES UNITY_BUILD_BATCH_SIZE 32)
# The shared libarchive brings libraries that would slow every start.
target_link_options(sandpool PRIVATE -Wl,--as-needed)
target_link_libraries(sandpool PRIVATE sandpool_client -l:libarchive.a sandpool_output sandpool_config sandpool_logs
                                       CLI11::CLI11
                                       nlohmann_json::nlohmann_json)
