find_package(GTest REQUIRED)
include(GoogleTest)

foreach(suite core ops cpu program model checkpoint text grammar hub data engine train server fuzz)
  add_subdirectory(${suite})
endforeach()
