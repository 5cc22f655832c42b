add_folder(images USES vmm SUBFOLDERS dockerfile)
target_link_libraries(sandpool_images PRIVATE PkgConfig::ARCHIVE PkgConfig::NETTLE nlohmann_json::nlohmann_json)
add_dependencies(sandpool_images sandpool-flatten)
configure_file(build-debian-image ${SANDPOOL_LIBEXEC}/build-debian-image COPYONLY)

# It runs under fakeroot, which the sanitizers do not allow.
sources_in(sources flatten)
add_helper(sandpool-flatten flatten/main.cpp ${sources})
include_folders(sandpool-flatten PRIVATE images)
target_link_libraries(sandpool-flatten PRIVATE sandpool_helper_base PkgConfig::ARCHIVE)

sources_in(sources revise)
add_helper(sandpool-revise revise/main.cpp ${sources})
include_folders(sandpool-revise PRIVATE images)
target_link_libraries(sandpool-revise PRIVATE sandpool_helper_base PkgConfig::ARCHIVE)
add_dependencies(sandpool_images sandpool-revise)
