add_executable(sandpool-bench batching.cpp checkpoints.cpp containers.cpp jail.cpp latency.cpp machines.cpp main.cpp
                              scale.cpp sustained.cpp workspaces.cpp)
target_link_libraries(sandpool-bench PRIVATE sandpool_test_support sandpool_pool sandpool_load)
set_target_properties(sandpool-bench PROPERTIES EXCLUDE_FROM_ALL ${SANDPOOL_SANITIZE})
