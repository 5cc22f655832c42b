add_executable(sandpool-bench main.cpp peers.cpp)
target_link_libraries(sandpool-bench PRIVATE sandpool_test_support sandpool_pool)

add_subdirectory(load)
