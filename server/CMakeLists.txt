pkg_check_modules(SYSTEMD REQUIRED IMPORTED_TARGET libsystemd)
add_folder(server USES sandboxes SUBFOLDERS ops)
target_link_libraries(sandpool_server PRIVATE PkgConfig::NETTLE)
target_link_libraries(sandpool_server PRIVATE PkgConfig::SYSTEMD)

add_library(sandpool_daemon OBJECT main.cpp)
target_link_libraries(sandpool_daemon PUBLIC sandpool_server PRIVATE CLI11::CLI11)

# Where io_uring is forbidden, the first hands over to the second, which has the same name among the processes.
foreach(program sandpoold sandpoold-epoll)
  add_executable(${program})
  target_link_libraries(${program} PRIVATE sandpool_daemon)
endforeach()
set_target_properties(sandpoold-epoll PROPERTIES SANDPOOL_EPOLL ON OUTPUT_NAME sandpoold
                                                 RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
add_dependencies(sandpoold sandpool-agent sandpool-changes)
if(NOT SANDPOOL_SANITIZE)
  add_dependencies(sandpoold sandpoold-epoll)
else()
  set_target_properties(sandpoold-epoll PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
