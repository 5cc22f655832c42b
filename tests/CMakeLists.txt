find_package(Catch2 REQUIRED)
include(Catch)

add_library(sandpool_test_support STATIC support/daemon.cpp support/tar.cpp)
include_folders(sandpool_test_support PUBLIC tests)
target_link_libraries(sandpool_test_support PUBLIC sandpool_client PRIVATE ${ARCHIVE_LIBRARIES})
add_dependencies(sandpool_test_support sandpoold sandpool)

function(add_suite name)
  sources_in(sources ${ARGN})
  add_executable(${name}-tests ${sources})
  set_target_properties(${name}-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(${name}-tests PRIVATE -O0)  # they wait far more than they compute
  target_link_libraries(${name}-tests PRIVATE sandpool_test_support sandpool_server Catch2::Catch2WithMain)
endfunction()

# Each folder's unit tests are in a folder of the same name here.
add_suite(unit ${SANDPOOL_FOLDERS} bench)
include_folders(unit-tests PRIVATE guest)
target_sources(unit-tests PRIVATE ../images/flatten/copying.cpp ../images/flatten/stack.cpp
                                  ../images/flatten/tree.cpp)
target_link_libraries(unit-tests PRIVATE sandpool_load sandpool_proxy)
target_compile_definitions(unit-tests PRIVATE SANDPOOL_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/samples"
                                              SANDPOOL_SOURCE="${PROJECT_SOURCE_DIR}")
catch_discover_tests(unit-tests TEST_PREFIX "unit: " PROPERTIES LABELS unit TIMEOUT 120 SKIP_RETURN_CODE 77)

# The conformance suite runs on real sandboxes of the back end that SANDPOOL_TEST_BACKEND names.
add_suite(conformance conformance)
target_compile_definitions(conformance-tests PRIVATE SANDPOOL_SOURCE="${PROJECT_SOURCE_DIR}")
# The sanitizers are for the daemon and the libraries, so the tests' own code opts out as the agent does.
set_target_properties(conformance-tests PROPERTIES UNITY_BUILD_BATCH_SIZE 32 SANDPOOL_UNSANITIZED ON)
target_link_options(conformance-tests PRIVATE $<$<BOOL:${SANDPOOL_SANITIZE}>:-fsanitize=address,undefined>)
add_helper(jail-probe support/jail_probe.cpp)
add_dependencies(conformance-tests jail-probe)
catch_discover_tests(conformance-tests TEST_PREFIX "conformance: "
                     PROPERTIES LABELS conformance TIMEOUT 600 SKIP_RETURN_CODE 77)

add_subdirectory(fuzz)

# grep exits with 1 if it finds nothing, and with 2 if it cannot read a folder.
list(REMOVE_ITEM SANDPOOL_FOLDERS io)
add_test(NAME "unit: only io includes Asio" COMMAND sh -c [[grep -rn '#include <asio' "$@"; test $? = 1]] -
         ${SANDPOOL_FOLDERS} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties("unit: only io includes Asio" PROPERTIES LABELS unit)

# The other files have scripts of their own.
foreach(name arrakis cluster desktop dockerfiles docs e2b e2b_javascript e2b_network e2b_templates e2b_volumes
             gateway guides images installing links mcp
             on_demand previews restarts sdk sdk_asyncio sdk_notebook sdk_repositories sdk_sessions sdk_state
             sdk_updates secrets service shared_store typescript vercel_ai)
  add_test(NAME "python: ${name}" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/python/run ${CMAKE_BINARY_DIR} test_${name}.py)
  set_tests_properties("python: ${name}" PROPERTIES LABELS python TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()

foreach(name deepagents harbor inspect openai_agents smolagents)
  add_test(NAME "python: framework ${name}"
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/frameworks/run ${CMAKE_BINARY_DIR} test_${name}.py)
  set_tests_properties("python: framework ${name}" PROPERTIES LABELS python TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()
