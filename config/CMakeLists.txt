find_package(tomlplusplus REQUIRED)
add_folder(config USES core)
target_link_libraries(sandpool_config PRIVATE tomlplusplus::tomlplusplus)
