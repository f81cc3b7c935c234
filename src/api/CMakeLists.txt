include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

tonic_layer(kernels SHARED SOURCES attention.cpp call.cpp loss.cpp operand.cpp rows.cpp
            USES backend_cpu backend_gpu program)
target_include_directories(tonic_kernels PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_options(tonic_kernels PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(tonic_kernels PROPERTIES
  EXPORT_NAME kernels SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/Tonic)
write_basic_package_version_file(TonicConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS tonic_kernels EXPORT Tonic COMPONENT kernels)
install(EXPORT Tonic FILE TonicConfig.cmake NAMESPACE Tonic:: DESTINATION ${package} COMPONENT kernels)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/TonicConfigVersion.cmake DESTINATION ${package} COMPONENT kernels)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE COMPONENT kernels)
