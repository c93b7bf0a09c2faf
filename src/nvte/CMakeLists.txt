# The operations are compiled once, and linked into both libraries. library.hpp lists what each one adds.
add_library(fuse8_nvte_operations OBJECT
  buffers.cpp errors.cpp operand.cpp outputs.cpp settings.cpp
  ops/activation.cpp ops/cast.cpp ops/dbias.cpp ops/norm.cpp ops/recipe.cpp ops/switches.cpp ops/transpose.cpp)

add_library(fuse8_nvte SHARED $<TARGET_OBJECTS:fuse8_nvte_operations>
  handles/configs.cpp handles/library.cpp handles/struct_norms.cpp handles/tensor_queries.cpp
  handles/tensors.cpp)
add_library(fuse8::nvte ALIAS fuse8_nvte)
set_target_properties(fuse8_nvte PROPERTIES EXPORT_NAME nvte)
target_include_directories(fuse8_nvte PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)

add_library(fuse8_overlay SHARED $<TARGET_OBJECTS:fuse8_nvte_operations> overlay/host.cpp overlay/log.cpp)
target_link_libraries(fuse8_overlay PRIVATE ${CMAKE_DL_LIBS})

foreach(target fuse8_nvte_operations fuse8_nvte fuse8_overlay)
  target_link_libraries(${target} PRIVATE fuse8 fuse8_text)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # The headers carry no visibility attributes: the version scripts alone decide what is exported.
  set_target_properties(${target} PROPERTIES CXX_VISIBILITY_PRESET default)
  target_compile_options(${target} PRIVATE -fno-semantic-interposition)
endforeach()

function(fuse8_export_only target script)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${script}")
  set_target_properties(${target} PROPERTIES
    LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${script})
endfunction()

fuse8_export_only(fuse8_nvte handles/exports.map)
fuse8_export_only(fuse8_overlay overlay/exports.map)
