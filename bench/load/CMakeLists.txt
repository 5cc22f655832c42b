sources_in(sources . chaos)
list(FILTER sources EXCLUDE REGEX "/report\\.cpp$")
add_library(sandpool_load STATIC ${sources})
include_folders(sandpool_load PUBLIC bench)
target_link_libraries(sandpool_load PUBLIC sandpool_core PRIVATE sandpool_client Threads::Threads)

add_executable(sandpool-load main.cpp report.cpp)
target_link_libraries(sandpool-load PRIVATE sandpool_load sandpool_output sandpool_config CLI11::CLI11)
add_dependencies(sandpool-load sandpoold)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)  # it only parses, and CLI11 is slow to optimise
