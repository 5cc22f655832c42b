pkg_check_modules(UV REQUIRED libuv-static)

sources_in(sources . boot channel commands copies files network python workspace)
add_helper(sandpool-agent main.cpp ${sources})
set_target_properties(sandpool-agent PROPERTIES UNITY_BUILD_BATCH_SIZE 64)
include_folders(sandpool-agent PRIVATE guest)
# The agent carries the interpreter, so that any image with Python can run it.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS python/interpreter.py)
file(READ python/interpreter.py interpreter)
file(CONFIGURE OUTPUT generated/guest/interpreter_source.h @ONLY
     CONTENT "inline constexpr const char* kInterpreterSource = R\"python(@interpreter@)python\";\n")
target_include_directories(sandpool-agent PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
target_link_libraries(sandpool-agent PRIVATE sandpool_helper_base ${UV_LIBRARIES} ${ARCHIVE_LIBRARIES}
                                             ${NETTLE_LIBRARIES} z)
# libuv refers to these name lookups, which a static C library cannot do and the agent never asks for.
target_link_options(sandpool-agent PRIVATE -static -s -Wl,--build-id=none
                    -Wl,--defsym=getpwuid_r=abort,--defsym=getgrgid_r=abort,--defsym=getaddrinfo=abort)

add_helper(sandpool-changes changes/main.cpp)
target_link_libraries(sandpool-changes PRIVATE sandpool_helper_base ${ARCHIVE_LIBRARIES})
target_link_options(sandpool-changes PRIVATE -static -s -Wl,--build-id=none)
