find_package(CLI11 REQUIRED)
add_library(sandpool_server STATIC archive_ops.cpp build_ops.cpp checkpoint_ops.cpp connection.cpp guest_ops.cpp
                                   interaction_ops.cpp lease_ops.cpp listener.cpp ops.cpp relay.cpp report_ops.cpp
                                   request.cpp server.cpp state_dir.cpp trail.cpp transfer.cpp workspace_ops.cpp)
target_link_libraries(sandpool_server PUBLIC sandpool_pool)

add_executable(sandpoold main.cpp)
target_link_libraries(sandpoold PRIVATE sandpool_server CLI11::CLI11)
add_dependencies(sandpoold sandpool-agent sandpool-changes)
