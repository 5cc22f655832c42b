add_folder(network USES logs jail channel)
add_dependencies(sandpool_network sandpool-net)

# It stands in for functions of the C library, as the sanitizers would.
sources_in(sources stack)
add_helper(sandpool-net stack/main.cpp ${sources})
include_folders(sandpool-net PRIVATE network)
target_link_libraries(sandpool-net PRIVATE sandpool_helper_base slirp)
