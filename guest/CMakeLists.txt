pkg_check_modules(UV REQUIRED libuv-static)

sources_in(sources . boot channel commands copies files interpreters kernel network volumes workspace)
add_helper(sandpool-agent main.cpp ${sources})
set_target_properties(sandpool-agent PROPERTIES UNITY_BUILD_BATCH_SIZE 64)
include_folders(sandpool-agent PRIVATE guest)
# The agent carries its scripts, so that they work in any image.
embed_texts(sandpool-agent guest/scripts.h kPythonScript interpreters/python.py kMagicsScript interpreters/magics.py
            kChartsScript interpreters/charts.py kJavascriptScript interpreters/javascript.js
            kShellScript interpreters/shell.sh kSudoScript commands/sudo.py)
target_link_libraries(sandpool-agent PRIVATE sandpool_helper_base ${UV_LIBRARIES} ${ARCHIVE_LIBRARIES}
                                             ${NETTLE_LIBRARIES} z)
# libuv refers to these name lookups, which a static C library cannot do and the agent never asks for.
target_link_options(sandpool-agent PRIVATE -static -s -Wl,--build-id=none
                    -Wl,--defsym=getpwuid_r=abort,--defsym=getgrgid_r=abort,--defsym=getaddrinfo=abort)

add_helper(sandpool-changes changes/main.cpp)
target_link_libraries(sandpool-changes PRIVATE sandpool_helper_base ${ARCHIVE_LIBRARIES})
target_link_options(sandpool-changes PRIVATE -static -s -Wl,--build-id=none)
