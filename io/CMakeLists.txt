pkg_check_modules(URING REQUIRED IMPORTED_TARGET liburing)

# Blocking calls only, for clients too.
add_library(sandpool_system STATIC child.cpp files.cpp heap.cpp host.cpp process.cpp unix_socket.cpp)
include_folders(sandpool_system PUBLIC io)
target_link_libraries(sandpool_system PUBLIC sandpool_core)

# Asio chooses its engine as it is compiled. A program gets io_uring unless it has the property SANDPOOL_EPOLL.
set(sources asio.cpp hangups.cpp lane.cpp loop.cpp stream.cpp)
foreach(engine uring epoll)
  add_library(sandpool_${engine} STATIC EXCLUDE_FROM_ALL ${sources})
  target_compile_definitions(sandpool_${engine} PRIVATE ASIO_SEPARATE_COMPILATION ASIO_NO_DEPRECATED)
  target_link_libraries(sandpool_${engine} PUBLIC sandpool_system Threads::Threads)
endforeach()
set_source_files_properties(asio.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_compile_definitions(sandpool_uring PRIVATE ASIO_HAS_IO_URING ASIO_DISABLE_EPOLL)
target_link_libraries(sandpool_uring PRIVATE PkgConfig::URING)

add_library(sandpool_io STATIC gate.cpp semaphore.cpp task.cpp workers.cpp)
target_link_libraries(sandpool_io PUBLIC sandpool_system Threads::Threads INTERFACE
                      $<IF:$<BOOL:$<TARGET_PROPERTY:SANDPOOL_EPOLL>>,sandpool_epoll,sandpool_uring>)
