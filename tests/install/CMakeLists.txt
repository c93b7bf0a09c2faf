# A user's project. It fetches fuse8 if FUSE8_GIT_URL is set, and otherwise finds an installed one.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

if(FUSE8_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(fuse8 GIT_REPOSITORY ${FUSE8_GIT_URL} GIT_TAG ${FUSE8_GIT_TAG})
  FetchContent_MakeAvailable(fuse8)
else()
  find_package(fuse8 0.1 REQUIRED)
endif()

add_executable(first_steps first_steps.cpp)
target_link_libraries(first_steps PRIVATE fuse8::fuse8)

add_executable(te_structs te_structs.cpp)
target_link_libraries(te_structs PRIVATE fuse8::nvte)
