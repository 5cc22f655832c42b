pkg_check_modules(ARCHIVE REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
add_library(sandpool_pool STATIC agent.cpp cache.cpp demand.cpp meter.cpp image.cpp leases.cpp pool.cpp sandbox.cpp state.cpp templates.cpp upload.cpp)
target_link_libraries(sandpool_pool PUBLIC sandpool_vmm PRIVATE PkgConfig::ARCHIVE PkgConfig::XXHASH)
