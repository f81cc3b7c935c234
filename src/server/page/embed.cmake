# The chat page's files become string literals.
foreach(file index.html chat.css chat.js)
  file(READ page/${file} ${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS page/${file})
endforeach()
configure_file(page/page_files.h.in page_files.h @ONLY)
target_include_directories(tonic_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
