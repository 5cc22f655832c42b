pkg_check_modules(ARCHIVE REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)

add_library(sandpool_store STATIC store/archive.cpp store/blobs.cpp store/catalogue.cpp store/draft.cpp store/hash.cpp
                                  store/manifest.cpp store/pack.cpp store/store.cpp)
target_link_libraries(sandpool_store PUBLIC sandpool_vmm
                      PRIVATE PkgConfig::ARCHIVE PkgConfig::SQLITE PkgConfig::XXHASH PkgConfig::ZSTD)

add_library(sandpool_pool STATIC agent.cpp cache.cpp demand.cpp meter.cpp image.cpp leases.cpp pool.cpp sandbox.cpp
                                 quotas.cpp sources.cpp state.cpp templates.cpp upload.cpp
                                 checkpoints/branching.cpp checkpoints/capturer.cpp checkpoints/loader.cpp
                                 checkpoints/parking.cpp checkpoints/promotions.cpp checkpoints/shelf.cpp
                                 checkpoints/starter.cpp)
target_link_libraries(sandpool_pool PUBLIC sandpool_store PRIVATE PkgConfig::ARCHIVE PkgConfig::XXHASH)
