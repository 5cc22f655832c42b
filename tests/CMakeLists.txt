find_package(Catch2 REQUIRED)
include(Catch)

add_library(sandpool_test_support STATIC support/daemon.cpp support/tar.cpp)
target_link_libraries(sandpool_test_support PUBLIC sandpool_client PRIVATE ${ARCHIVE_LIBRARIES})
add_dependencies(sandpool_test_support sandpoold sandpool)

# A suite is every source file in its folder, so that none can be left out by mistake.
function(add_suite name)
  file(GLOB sources ${name}/*.cpp)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
  add_executable(${name}-tests ${sources})
  set_target_properties(${name}-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(${name}-tests PRIVATE -O0)  # they wait far more than they compute
  target_link_libraries(${name}-tests PRIVATE sandpool_test_support sandpool_pool Catch2::Catch2WithMain)
endfunction()

add_suite(unit)
target_sources(unit-tests PRIVATE ../pool/layers/stack.cpp ../pool/layers/tree.cpp)
target_link_libraries(unit-tests PRIVATE sandpool_load)
target_compile_definitions(unit-tests PRIVATE SANDPOOL_SAMPLES="${CMAKE_CURRENT_SOURCE_DIR}/samples")
catch_discover_tests(unit-tests TEST_PREFIX "unit: " PROPERTIES LABELS unit TIMEOUT 120 SKIP_RETURN_CODE 77)

# The conformance suite runs on real sandboxes of the back end that SANDPOOL_TEST_BACKEND names.
add_suite(conformance)
target_compile_definitions(conformance-tests PRIVATE SANDPOOL_SOURCE="${PROJECT_SOURCE_DIR}")
# The sanitizers are for the daemon and the libraries, so the tests' own code opts out as the agent does.
set_target_properties(conformance-tests PROPERTIES UNITY_BUILD_BATCH_SIZE 32 SANDPOOL_GUEST ON)
target_link_options(conformance-tests PRIVATE $<$<BOOL:${SANDPOOL_SANITIZE}>:-fsanitize=address,undefined>)
add_executable(jail-probe jail/probe.cpp)
set_target_properties(jail-probe PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
add_dependencies(conformance-tests jail-probe)
catch_discover_tests(conformance-tests TEST_PREFIX "conformance: "
                     PROPERTIES LABELS conformance TIMEOUT 600 SKIP_RETURN_CODE 77)

add_subdirectory(fuzz)

add_test(NAME layering COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-layering WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})

# The other files have scripts of their own.
foreach(name arrakis cluster desktop e2b e2b_javascript gateway links mcp sdk sdk_asyncio sdk_repositories sdk_state service)
  add_test(NAME "python: ${name}" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/python/run ${CMAKE_BINARY_DIR} test_${name}.py)
  set_tests_properties("python: ${name}" PROPERTIES LABELS python TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()
