pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)

add_folder(store USES logs io jail)
target_link_libraries(sandpool_store PRIVATE PkgConfig::ARCHIVE PkgConfig::SQLITE PkgConfig::XXHASH PkgConfig::ZSTD)
add_dependencies(sandpool_store sandpool-unpack)

# It is static so that it opens no file, not even a library.
add_helper(sandpool-unpack unpack/main.cpp unpack/unpack.cpp records.cpp hash.cpp ../core/error.cpp ../core/fd.cpp
           ../core/text.cpp)
include_folders(sandpool-unpack PRIVATE core store)
target_link_libraries(sandpool-unpack PRIVATE ${ARCHIVE_LIBRARIES} ${XXHASH_LIBRARIES} ${ZSTD_LIBRARIES})
target_link_options(sandpool-unpack PRIVATE -static-pie)
target_compile_options(sandpool-unpack PRIVATE -fPIE)
