pkg_check_modules(SECCOMP REQUIRED IMPORTED_TARGET libseccomp)
add_folder(jail USES config supervisor SUBFOLDERS forks)
target_link_libraries(sandpool_jail PUBLIC Threads::Threads PRIVATE PkgConfig::SECCOMP)
add_dependencies(sandpool_jail sandpool-jail)

# Static, as every machine's start waits for it.
sources_in(sources jailer)
add_helper(sandpool-jail jailer/main.cpp ${sources})
include_folders(sandpool-jail PRIVATE jail)
target_link_libraries(sandpool-jail PRIVATE sandpool_helper_base)
target_link_options(sandpool-jail PRIVATE -static)
