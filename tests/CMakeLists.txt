find_package(GTest REQUIRED)
include(GoogleTest)

foreach(suite core ops program model checkpoint text hub data engine train server)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${suite}/CMakeLists.txt)
    add_subdirectory(${suite})
  endif()
endforeach()
