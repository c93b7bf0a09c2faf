# The default build's choice for cards that CUDA 12.8 knows, and for later ones.
cmake_minimum_required(VERSION 3.25)
include(${CMAKE_CURRENT_LIST_DIR}/../cmake/Architectures.cmake)

set(cards 89 90 103 121 110 130)
set(expected 89-real 90-real 100-real 120-real 100-virtual 120-virtual)
foreach(card wanted IN ZIP_LISTS cards expected)
  fuse8_nearest_architecture(found ${card} "75;80;86;87;89;90;100;101;120")
  if(NOT found STREQUAL wanted)
    message(SEND_ERROR "sm_${card} gets ${found}, but it needs ${wanted}")
  endif()
endforeach()
