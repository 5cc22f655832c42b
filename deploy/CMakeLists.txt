# What `cmake --install` and the Debian package hold. Programs find their helpers by their own place, so the layout
# under the prefix is fixed.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME sandpool)

install(TARGETS sandpoold sandpool sandpool-load DESTINATION bin)
install(TARGETS sandpoold-epoll sandpool-agent sandpool-changes sandpool-flatten sandpool-jail sandpool-net
                sandpool-proxy sandpool-qemu-flags sandpool-qemu-fork sandpool-revise sandpool-supervisor sandpool-unpack
        DESTINATION libexec/sandpool)
install(PROGRAMS ../images/build-debian-image DESTINATION libexec/sandpool)
install(FILES systemd/sandpool.service systemd/sandpool.socket DESTINATION lib/systemd/system)
install(FILES systemd/sandpool.conf DESTINATION lib/sysusers.d)
install(FILES sandpool.toml DESTINATION share/sandpool)
install(DIRECTORY apparmor DESTINATION share/sandpool)
install(FILES ../README.md ../LICENSE DESTINATION share/doc/sandpool)
install(DIRECTORY ../docs ../examples DESTINATION share/doc/sandpool USE_SOURCE_PERMISSIONS)
install(DIRECTORY kubernetes nomad DESTINATION share/doc/sandpool/deploy)
install(FILES alerts.yml DESTINATION share/doc/sandpool/deploy)

set(programs sandpool sandpool-load sandpoold)
set(sections 1 1 8)
foreach(program section IN ZIP_LISTS programs sections)
  add_custom_command(OUTPUT ${program}.${section}.gz ${program}.bash _${program} ${program}.fish DEPENDS ${program}
                     COMMAND ${program} --generate=man >${program}.${section}
                     COMMAND gzip -9nf ${program}.${section}
                     COMMAND ${program} --generate=bash >${program}.bash
                     COMMAND ${program} --generate=zsh >_${program}
                     COMMAND ${program} --generate=fish >${program}.fish)
  list(APPEND generated ${program}.bash)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${program}.${section}.gz DESTINATION share/man/man${section})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${program}.bash DESTINATION share/bash-completion/completions
          RENAME ${program})
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_${program} DESTINATION share/zsh/vendor-completions)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${program}.fish DESTINATION share/fish/vendor_completions.d)
endforeach()
add_custom_target(installed ALL DEPENDS ${generated})

# The Python package's source. pipx installs the MCP server and the gateway from it, with the libraries that they need.
install(FILES ../client/python/pyproject.toml DESTINATION share/sandpool/python)
install(DIRECTORY ../client/python/src DESTINATION share/sandpool/python PATTERN __pycache__ EXCLUDE)
# Debian's own Python finds the SDK there too.
file(CONFIGURE OUTPUT sandpool.pth CONTENT "../../../share/sandpool/python/src\n")
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sandpool.pth DESTINATION lib/python3/dist-packages)

# The C++ client. Its headers name each other from sandpool/, so that a user's own core/ is not taken for ours.
set(libraries sandpool_client sandpool_protocol sandpool_system sandpool_core)
install(TARGETS ${libraries} EXPORT sandpool DESTINATION lib INCLUDES DESTINATION include)
set_target_properties(sandpool_client PROPERTIES EXPORT_NAME client INTERFACE_COMPILE_FEATURES cxx_std_20)
install(EXPORT sandpool NAMESPACE sandpool:: FILE sandpool-config.cmake DESTINATION lib/cmake/sandpool)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(sandpool-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/sandpool-config-version.cmake DESTINATION lib/cmake/sandpool)
file(GLOB op_headers RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/protocol/ops/*.h)
list(TRANSFORM op_headers REPLACE "\\.h$" "")
foreach(header client/client client/forward client/workspace core/byte_queue core/error core/fd core/paths core/units
               protocol/codec protocol/fields protocol/frames protocol/op protocol/ops protocol/value ${op_headers})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../${header}.h)
  file(READ ../${header}.h text)
  string(REGEX REPLACE "#include \"(client/)?" "#include \"sandpool/" text "${text}")
  string(REGEX REPLACE "^client/" "" header ${header})
  file(CONFIGURE OUTPUT include/sandpool/${header}.h CONTENT "@text@" @ONLY)
endforeach()
install(DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/include/sandpool DESTINATION include)

# Only the package writes to /etc.
install(FILES sandpool.toml DESTINATION /etc/sandpool COMPONENT debian EXCLUDE_FROM_ALL)
install(FILES ../LICENSE DESTINATION share/doc/sandpool RENAME copyright COMPONENT debian EXCLUDE_FROM_ALL)

set(CPACK_GENERATOR DEB)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_COMPONENTS_ALL sandpool debian)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ
                                                WORLD_EXECUTE)
set(CPACK_PACKAGE_CONTACT "The sandpool project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "warm pool of microVMs for AI agents")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Hands out clean, running machines over a Unix socket. Their users run untrusted
code in them, checkpoint them, go back, and fork them.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
string(JOIN ", " CPACK_DEBIAN_PACKAGE_DEPENDS "qemu-system-x86 (>= 1:7.2)" mmdebstrap apt ca-certificates debian-archive-keyring gpg
       erofs-utils e2fsprogs fakeroot fakechroot kmod xz-utils zstd lz4 "python3 (>= 3.11)" python3-msgpack
       "systemd | systemd-standalone-sysusers | systemd-sysusers")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "git, pipx, skopeo")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libarchive-dev, libxxhash-dev, runsc")
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA debian/*)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
set(CPACK_STRIP_FILES ON)
include(CPack)
