sources_in(sources .)
add_executable(sandpool-bench main.cpp ${sources})
target_link_libraries(sandpool-bench PRIVATE sandpool_test_support sandpool_sandboxes sandpool_load)
set_target_properties(sandpool-bench PROPERTIES EXCLUDE_FROM_ALL ${SANDPOOL_SANITIZE})
