find_package(nlohmann_json REQUIRED)
add_library(sandpool_vmm STATIC backends.cpp clone_files.cpp parts.cpp process_machine.cpp program.cpp storage.cpp traits.cpp
                                cloud_hypervisor/backend.cpp firecracker/backend.cpp gvisor/backend.cpp gvisor/machine.cpp
                                http/backend.cpp http/client.cpp http/machine.cpp
                                qemu/arguments.cpp qemu/backend.cpp qemu/machine.cpp qemu/qmp.cpp qemu/stream.cpp)
target_link_libraries(sandpool_vmm PUBLIC sandpool_io sandpool_settings PRIVATE nlohmann_json::nlohmann_json)
