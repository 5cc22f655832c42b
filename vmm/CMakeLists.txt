find_package(nlohmann_json REQUIRED)
add_library(sandpool_vmm STATIC backends.cpp storage.cpp
                                qemu/arguments.cpp qemu/backend.cpp qemu/machine.cpp qemu/qmp.cpp)
target_link_libraries(sandpool_vmm PUBLIC sandpool_io sandpool_settings PRIVATE nlohmann_json::nlohmann_json)
