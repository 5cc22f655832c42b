find_package(nlohmann_json REQUIRED)
pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET libseccomp)

add_library(sandpool_vmm STATIC backends.cpp clone_files.cpp parts.cpp process_machine.cpp program.cpp storage.cpp traits.cpp
                                cloud_hypervisor/backend.cpp firecracker/backend.cpp gvisor/backend.cpp gvisor/machine.cpp
                                http/backend.cpp http/client.cpp http/machine.cpp
                                jail/cgroups.cpp jail/jail.cpp jail/policy.cpp network/helper.cpp
                                jail/forks/family.cpp jail/forks/inspection.cpp jail/forks/server.cpp
                                qemu/descriptors.cpp qemu/fork_server.cpp
                                qemu/arguments.cpp qemu/backend.cpp qemu/machine.cpp qemu/qmp.cpp qemu/stream.cpp)
target_link_libraries(sandpool_vmm PUBLIC sandpool_io sandpool_settings
                      PRIVATE nlohmann_json::nlohmann_json PkgConfig::SECCOMP)
add_dependencies(sandpool_vmm sandpool-jail sandpool-net sandpool-qemu-flags sandpool-qemu-fork)

# Static, as every machine's start waits for it.
add_executable(sandpool-jail jail/jailer/keeper.cpp jail/jailer/landlock.cpp jail/jailer/main.cpp jail/jailer/root.cpp)
set_target_properties(sandpool-jail PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
target_link_libraries(sandpool-jail PRIVATE $<IF:$<BOOL:${SANDPOOL_SANITIZE}>,sandpool_guest_shared,sandpool_protocol>)
target_link_options(sandpool-jail PRIVATE -static)

# It stands in for functions of the C library, as the sanitizers would.
add_executable(sandpool-net network/stack/main.cpp network/stack/names.cpp network/stack/sockets.cpp)
set_target_properties(sandpool-net PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
target_link_libraries(sandpool-net PRIVATE $<IF:$<BOOL:${SANDPOOL_SANITIZE}>,sandpool_guest_shared,sandpool_core> slirp)

# QEMU loads them, so they have no sanitizers, and need nothing but the C library.
add_library(sandpool-qemu-flags MODULE qemu/preload/flags.cpp)
add_library(sandpool-qemu-fork MODULE qemu/preload/clone.cpp qemu/preload/fork.cpp qemu/preload/threads.cpp)
foreach(library sandpool-qemu-flags sandpool-qemu-fork)
  set_target_properties(${library} PROPERTIES SANDPOOL_GUEST ON PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
  target_compile_options(${library} PRIVATE -fno-exceptions -fno-threadsafe-statics -U_GLIBCXX_ASSERTIONS)
  target_link_options(${library} PRIVATE -Wl,--as-needed,-z,now)
endforeach()
target_include_directories(sandpool-qemu-fork PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(sandpool-qemu-fork PROPERTIES CXX_VISIBILITY_PRESET hidden)
