pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)

# Blocking calls only, for clients too.
add_library(sandpool_system STATIC child.cpp host.cpp process.cpp unix_socket.cpp)
target_link_libraries(sandpool_system PUBLIC sandpool_core)

add_library(sandpool_io STATIC asio.cpp channel.cpp hangups.cpp lane.cpp loop.cpp stream.cpp workers.cpp)
set_source_files_properties(asio.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(sandpool_io PRIVATE ASIO_SEPARATE_COMPILATION ASIO_NO_DEPRECATED ASIO_HAS_IO_URING
                                               ASIO_DISABLE_EPOLL)
target_link_libraries(sandpool_io PUBLIC sandpool_system sandpool_protocol Threads::Threads PRIVATE PkgConfig::URING)
