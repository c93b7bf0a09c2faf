# `cmake --install`: the libraries and headers, the tool, a CMake package and pkg-config files.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set_target_properties(fuse8 fuse8_nvte PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
set_target_properties(fuse8_nvte fuse8_overlay PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS fuse8 fuse8_nvte EXPORT fuse8 INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS fuse8_overlay)
install(DIRECTORY include/ TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

if(TARGET fuse8_cli)
  file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(fuse8_cli PROPERTIES INSTALL_RPATH $ORIGIN/${bin_to_lib})
  install(TARGETS fuse8_cli)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fuse8)
install(EXPORT fuse8 NAMESPACE fuse8:: FILE fuse8-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(${PROJECT_BINARY_DIR}/fuse8-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fuse8-config-version.cmake DESTINATION ${package_dir})

# The paths are relative to the file, so that the installation can move.
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
function(fuse8_install_pkg_config library description)
  configure_file(cmake/library.pc.in ${library}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
fuse8_install_pkg_config(fuse8 "Norms, activations and FP8 casts: the C++20 API")
fuse8_install_pkg_config(fuse8_nvte "Norms, activations and FP8 casts behind TransformerEngine's C ABI")
