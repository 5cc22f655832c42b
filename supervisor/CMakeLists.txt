add_folder(supervisor USES logs protocol system)
target_link_libraries(sandpool_supervisor PUBLIC Threads::Threads)
add_dependencies(sandpool_supervisor sandpool-supervisor)

# Static, as it goes on running after an upgrade has replaced the libraries.
sources_in(sources program)
add_helper(sandpool-supervisor program/main.cpp wire.cpp ${sources} ../io/child.cpp)
include_folders(sandpool-supervisor PRIVATE supervisor io)
target_link_libraries(sandpool-supervisor PRIVATE sandpool_helper_base)
target_link_options(sandpool-supervisor PRIVATE -static)
