cmake_minimum_required(VERSION 3.25)
project(sandpool VERSION 0.1.0 LANGUAGES CXX)

option(SANDPOOL_SANITIZE "Build the host programs with ASan and UBSan" OFF)
option(SANDPOOL_FUZZ "Build for scripts/fuzz, with clang" OFF)
set(SANDPOOL_OPTIMISE 2 CACHE STRING "How far to optimise: what follows -O")
option(SANDPOOL_WERROR "Treat warnings as errors" OFF)
option(SANDPOOL_TESTS "Build the tests and benchmarks" ON)
set(SANDPOOL_LEAVE_OUT "" CACHE STRING "Targets to build only when they are named")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O${SANDPOOL_OPTIMISE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Headers take most of the compiler's and the linter's time, so a target's files are compiled together.
set(CMAKE_UNITY_BUILD ON CACHE BOOL "Compile each target's files in batches")
set(CMAKE_UNITY_BUILD_BATCH_SIZE 24)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(SANDPOOL_LIBEXEC ${CMAKE_BINARY_DIR}/libexec/sandpool)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
pkg_check_modules(ARCHIVE REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(NETTLE REQUIRED IMPORTED_TARGET nettle)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fstack-protector-strong
                    -ffunction-sections -fdata-sections $<$<BOOL:${SANDPOOL_WERROR}>:-Werror>)
# g++ takes a lambda in a coroutine for a linkage fault if the file is part of a batch.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_link_options(-Wl,--gc-sections -Wl,-z,relro,-z,now)

# Static programs, such as the agent, cannot have sanitizers. They opt out with the property SANDPOOL_UNSANITIZED.
if(SANDPOOL_SANITIZE)
  set(on_host $<NOT:$<BOOL:$<TARGET_PROPERTY:SANDPOOL_UNSANITIZED>>>)
  add_compile_options("$<${on_host}:-O0;-g1;-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  # Checks on each use of a pointer would double the time to compile, and ASan finds most of what they do.
  add_compile_options("$<${on_host}:-fno-sanitize=null,alignment,vptr,pointer-overflow>"
                      "$<$<AND:${on_host},$<CXX_COMPILER_ID:GNU>>:--param=asan-instrumentation-with-call-threshold=0>")
  add_link_options("$<${on_host}:-fsanitize=address,undefined>")
endif()

if(SANDPOOL_FUZZ)
  add_compile_options(-gline-tables-only -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  add_compile_options(-fno-sanitize=function) # clang 14 cannot compile a coroutine with it
endif()

include(cmake/folders.cmake)
# A folder can use only those that come before it.
set(SANDPOOL_FOLDERS core config protocol io supervisor jail store vmm channel network machine images templates pool
                     workspaces sandboxes server guest client)
foreach(folder ${SANDPOOL_FOLDERS})
  add_subdirectory(${folder})
endforeach()

add_subdirectory(bench/load)

if(SANDPOOL_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(bench)
endif()
add_subdirectory(deploy)
set_property(TARGET ${SANDPOOL_LEAVE_OUT} PROPERTY EXCLUDE_FROM_ALL ON)
