add_folder(vmm USES store SUBFOLDERS cloud_hypervisor firecracker gvisor http qemu)
target_link_libraries(sandpool_vmm PRIVATE nlohmann_json::nlohmann_json)
set_source_files_properties(http/response.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Beast is slow to compile
add_dependencies(sandpool_vmm sandpool-qemu-flags sandpool-qemu-fork)

# QEMU loads them, so they have no sanitizers, and need nothing but the C library.
add_library(sandpool-qemu-flags MODULE qemu/preload/flags.cpp)
add_library(sandpool-qemu-fork MODULE qemu/preload/clone.cpp qemu/preload/fork.cpp qemu/preload/threads.cpp)
foreach(library sandpool-qemu-flags sandpool-qemu-fork)
  set_target_properties(${library} PROPERTIES SANDPOOL_UNSANITIZED ON PREFIX ""
                                              LIBRARY_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
  target_compile_options(${library} PRIVATE -fno-exceptions -fno-threadsafe-statics -U_GLIBCXX_ASSERTIONS)
  target_link_options(${library} PRIVATE -Wl,--as-needed,-z,now)
endforeach()
include_folders(sandpool-qemu-fork PRIVATE jail vmm)
set_target_properties(sandpool-qemu-fork PROPERTIES CXX_VISIBILITY_PRESET hidden)
