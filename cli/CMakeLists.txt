file(GLOB sources CONFIGURE_DEPENDS *.cpp problems/*.cpp)
list(FILTER sources EXCLUDE REGEX /main.cpp$)
add_library(fuse8_bench OBJECT ${sources} $<$<BOOL:${FUSE8_WITH_CUDA}>:machine_cuda.cu>)
# Nothing in these is timed, or loops over data.
set_source_files_properties(bench.cpp cases.cpp demo.cpp info.cpp main.cpp report.cpp targets.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(fuse8_bench PUBLIC "${PROJECT_SOURCE_DIR}" PRIVATE "${PROJECT_SOURCE_DIR}/src")
# Not fuse8_nvte: peers define the same symbols, and are loaded at run time.
target_link_libraries(fuse8_bench PUBLIC
  fuse8 fuse8_support nlohmann_json::nlohmann_json fmt::fmt-header-only OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

add_executable(fuse8_cli main.cpp)
set_target_properties(fuse8_cli PROPERTIES OUTPUT_NAME fuse8)
target_link_libraries(fuse8_cli PRIVATE fuse8_bench CLI11::CLI11)
