pkg_check_modules(UV REQUIRED libuv-static)

set(shared sandpool_protocol)
if(SANDPOOL_SANITIZE)
  # The agent needs its own, unsanitized copy of the code that it shares with the host.
  foreach(library core protocol)
    get_target_property(sources sandpool_${library} SOURCES)
    list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/${library}/)
    list(APPEND shared_sources ${sources})
  endforeach()
  add_library(sandpool_guest_shared STATIC ${shared_sources})
  target_compile_definitions(sandpool_guest_shared PRIVATE MSGPACK_NO_BOOST)
  set_target_properties(sandpool_guest_shared PROPERTIES SANDPOOL_GUEST ON)
  set(shared sandpool_guest_shared)
endif()

add_executable(sandpool-agent background.cpp boot.cpp borrowed_thread.cpp calls.cpp cgroups.cpp connections.cpp
                              datagrams.cpp events.cpp files.cpp generators.cpp hold.cpp hosted.cpp identity.cpp
                              interface.cpp interpreter.cpp job.cpp lane.cpp main.cpp memory_guard.cpp mounts.cpp
                              namespaces.cpp network.cpp own_connections.cpp patient_disk.cpp port.cpp proc.cpp
                              process.cpp process_memory.cpp remove.cpp spawn.cpp terminal.cpp timeout.cpp
                              transfers.cpp tunnel.cpp users.cpp watch.cpp workspace/changes.cpp workspace/notes.cpp
                              workspace/ops.cpp workspace/patch.cpp workspace/tools.cpp)
# The agent carries the interpreter, so that any image with Python can run it.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS python/interpreter.py)
file(READ python/interpreter.py interpreter)
file(CONFIGURE OUTPUT interpreter_source.h @ONLY
     CONTENT "inline constexpr const char* kInterpreterSource = R\"python(@interpreter@)python\";\n")
target_include_directories(sandpool-agent PRIVATE ${PROJECT_BINARY_DIR})
set_target_properties(sandpool-agent PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC}
                                                UNITY_BUILD_BATCH_SIZE 64)
target_link_libraries(sandpool-agent PRIVATE ${shared} ${UV_LIBRARIES} ${ARCHIVE_LIBRARIES} ${NETTLE_LIBRARIES} z)
# libuv refers to these name lookups, which a static C library cannot do and the agent never asks for.
target_link_options(sandpool-agent PRIVATE -static -s -Wl,--build-id=none
                    -Wl,--defsym=getpwuid_r=abort,--defsym=getgrgid_r=abort,--defsym=getaddrinfo=abort)

add_executable(sandpool-changes changes/main.cpp)
set_target_properties(sandpool-changes PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
target_link_libraries(sandpool-changes PRIVATE ${shared} ${ARCHIVE_LIBRARIES})
target_link_options(sandpool-changes PRIVATE -static -s -Wl,--build-id=none)

configure_file(image/build-debian-image ${SANDPOOL_LIBEXEC}/build-debian-image COPYONLY)
