# fmt's headers. pip and FetchContent install no system packages, so they are fetched where they are missing.
find_package(fmt 9 QUIET)
if(NOT TARGET fmt::fmt-header-only)
  message(STATUS "fuse8: fetching fmt, since version 9 or later is not installed (on Debian: libfmt-dev)")
  include(FetchContent)
  # That folder has no CMakeLists.txt, so nothing of fmt's is built or installed.
  FetchContent_Declare(fuse8_fmt
    GIT_REPOSITORY https://github.com/fmtlib/fmt.git GIT_TAG 9.1.0 GIT_SHALLOW ON SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(fuse8_fmt)
  add_library(fmt::fmt-header-only INTERFACE IMPORTED)
  target_include_directories(fmt::fmt-header-only INTERFACE ${fuse8_fmt_SOURCE_DIR}/include)
  target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
endif()
# Programs that are not installed link the compiled library where there is one, which builds sooner.
if(NOT TARGET fmt::fmt)
  add_library(fmt::fmt INTERFACE IMPORTED)
  target_link_libraries(fmt::fmt INTERFACE fmt::fmt-header-only)
endif()
