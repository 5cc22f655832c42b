add_folder(network USES logs jail store channel)
add_dependencies(sandpool_network sandpool-net sandpool-proxy)

# It stands in for functions of the C library, as the sanitizers would.
sources_in(sources stack)
add_helper(sandpool-net stack/main.cpp ${sources})
include_folders(sandpool-net PRIVATE network)
target_link_libraries(sandpool-net PRIVATE sandpool_helper_base slirp)

pkg_check_modules(PROXY REQUIRED IMPORTED_TARGET openssl libnghttp2 zlib)
sources_in(sources proxy)
set_source_files_properties(proxy/http1_reader.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Beast is slow to compile
add_library(sandpool_proxy STATIC ${sources})
include_folders(sandpool_proxy PUBLIC network)
target_link_libraries(sandpool_proxy PUBLIC sandpool_protocol PkgConfig::PROXY)

# The sanitizers cannot run in its jail, so under them only the tests link to that library.
if(SANDPOOL_SANITIZE)
  add_helper(sandpool-proxy proxy/main.cpp ${sources})
  include_folders(sandpool-proxy PRIVATE network)
  target_link_libraries(sandpool-proxy PRIVATE sandpool_helper_base PkgConfig::PROXY)
else()
  add_helper(sandpool-proxy proxy/main.cpp)
  target_link_libraries(sandpool-proxy PRIVATE sandpool_proxy)
endif()
