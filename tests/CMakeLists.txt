find_package(GTest REQUIRED)
include(GoogleTest)

foreach(suite core ops cpu hip program api model checkpoint text chat grammar hub data engine train quantize server fuzz)
  add_subdirectory(${suite})
endforeach()
