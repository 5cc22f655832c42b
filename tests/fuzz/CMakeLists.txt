set(targets checkpoint client dockerfile guest lane proxy)
list(TRANSFORM targets APPEND .cpp OUTPUT_VARIABLE sources)
set(samples SANDPOOL_SAMPLES="${PROJECT_SOURCE_DIR}/tests/samples")

if(NOT SANDPOOL_FUZZ)
  # Never built. It is how the linter learns of these files.
  add_library(sandpool_fuzz_sources OBJECT EXCLUDE_FROM_ALL ${sources} fuzz.cpp rig.cpp)
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  include_folders(sandpool_fuzz_sources PRIVATE ${SANDPOOL_FOLDERS} tests)
  target_compile_definitions(sandpool_fuzz_sources PRIVATE ${samples})
  return()
endif()

pkg_check_modules(STORAGE REQUIRED IMPORTED_TARGET libarchive sqlite3 libxxhash libzstd)

# All that channel/ and store/ link to would take several times as long to build as these parts.
set(channel_sources channel/agent.cpp channel/channel.cpp channel/lane_upload.cpp tests/fuzz/rig.cpp)
set(store_sources store/blobs.cpp store/catalogue.cpp store/collection.cpp store/manifest_writer.cpp store/hash.cpp
                  store/importer.cpp store/manifest.cpp store/pack.cpp store/parts.cpp store/records.cpp store/store.cpp
                  store/unpack/unpack.cpp)
foreach(part channel store)
  list(TRANSFORM ${part}_sources PREPEND ${PROJECT_SOURCE_DIR}/)
  add_library(sandpool_fuzzed_${part} STATIC ${${part}_sources})
  include_folders(sandpool_fuzzed_${part} PUBLIC ${part} config jail tests)
endforeach()
target_link_libraries(sandpool_fuzzed_channel PUBLIC sandpool_io sandpool_protocol)
target_link_libraries(sandpool_fuzzed_store PUBLIC sandpool_system sandpool_protocol PkgConfig::STORAGE)

add_library(sandpool_fuzz STATIC fuzz.cpp)
include_folders(sandpool_fuzz PUBLIC tests)
target_link_libraries(sandpool_fuzz PUBLIC sandpool_protocol)
target_link_options(sandpool_fuzz PUBLIC -fsanitize=fuzzer,address,undefined)

foreach(target ${targets})
  add_executable(fuzz-${target} ${target}.cpp)
  target_link_libraries(fuzz-${target} PRIVATE sandpool_fuzz)
endforeach()
target_link_libraries(fuzz-checkpoint PRIVATE sandpool_fuzzed_store)
target_link_libraries(fuzz-guest PRIVATE sandpool_fuzzed_channel)
target_link_libraries(fuzz-lane PRIVATE sandpool_fuzzed_channel)
file(GLOB dockerfile_sources ${PROJECT_SOURCE_DIR}/images/dockerfile/*.cpp)
target_sources(fuzz-dockerfile PRIVATE ${dockerfile_sources} ${PROJECT_SOURCE_DIR}/config/dockerignore.cpp
                                       ${PROJECT_SOURCE_DIR}/config/image_name.cpp)
include_folders(fuzz-dockerfile PRIVATE config images)
target_link_libraries(fuzz-proxy PRIVATE sandpool_proxy)
target_compile_definitions(fuzz-checkpoint PRIVATE ${samples})
