pkg_check_modules(ARCHIVE REQUIRED IMPORTED_TARGET libarchive)
pkg_check_modules(NETTLE REQUIRED IMPORTED_TARGET nettle)
pkg_check_modules(SQLITE REQUIRED IMPORTED_TARGET sqlite3)
pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
pkg_check_modules(ZSTD REQUIRED IMPORTED_TARGET libzstd)

add_library(sandpool_store STATIC store/archive.cpp store/blobs.cpp store/catalogue.cpp store/collection.cpp store/draft.cpp store/hash.cpp
                                  store/intake.cpp store/manifest.cpp store/pack.cpp store/records.cpp store/store.cpp)
target_link_libraries(sandpool_store PUBLIC sandpool_vmm
                      PRIVATE PkgConfig::ARCHIVE PkgConfig::SQLITE PkgConfig::XXHASH PkgConfig::ZSTD)

# It is static so that it opens no file, not even a library. The sanitizers would, so it opts out as the agent does.
add_executable(sandpool-unpack store/unpack_main.cpp store/unpack.cpp store/records.cpp store/hash.cpp
                               ../core/error.cpp ../core/fd.cpp ../core/text.cpp)
set_target_properties(sandpool-unpack PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
target_link_libraries(sandpool-unpack PRIVATE ${ARCHIVE_LIBRARIES} ${XXHASH_LIBRARIES} ${ZSTD_LIBRARIES})
target_link_options(sandpool-unpack PRIVATE -static-pie)
target_compile_options(sandpool-unpack PRIVATE -fPIE)
add_dependencies(sandpool_store sandpool-unpack)

# It runs under fakeroot, which the sanitizers do not allow.
add_executable(sandpool-flatten layers/flatten_main.cpp layers/stack.cpp layers/tree.cpp ../core/accounts.cpp
                                ../core/error.cpp ../core/fd.cpp ../core/paths.cpp ../core/text.cpp ../core/units.cpp)
set_target_properties(sandpool-flatten PROPERTIES SANDPOOL_GUEST ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
target_link_libraries(sandpool-flatten PRIVATE PkgConfig::ARCHIVE)

add_library(sandpool_pool STATIC agent.cpp booted.cpp cache.cpp demand.cpp meter.cpp image.cpp image_stages.cpp
                                 leases.cpp pool.cpp sandbox.cpp quotas.cpp sources.cpp state.cpp templates.cpp
                                 admission.cpp disk_watch.cpp fork_supply.cpp
                                 upload.cpp builds/builder.cpp builds/builds.cpp builds/recipe.cpp layers/pack.cpp
                                 checkpoints/branching.cpp checkpoints/capturer.cpp checkpoints/loader.cpp
                                 checkpoints/parking.cpp checkpoints/promotions.cpp checkpoints/shelf.cpp
                                 checkpoints/starter.cpp network/gateway.cpp network/networks.cpp network/warden.cpp
                                 workspaces/delivery.cpp workspaces/workspaces.cpp)
set_target_properties(sandpool_pool PROPERTIES UNITY_BUILD_BATCH_SIZE 40)
target_link_libraries(sandpool_pool PUBLIC sandpool_store PRIVATE PkgConfig::ARCHIVE PkgConfig::NETTLE)
add_dependencies(sandpool_pool sandpool-flatten)
