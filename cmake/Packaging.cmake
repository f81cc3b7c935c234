# What `cmake --install` lays out, and the .deb and .tar.gz that CPack makes of it. The tree works wherever it is
# put: libraries whose versions differ between distributions travel in lib/tonic.

include(GNUInstallDirs)

set(private_libraries lib/tonic)
set_target_properties(tonic PROPERTIES INSTALL_RPATH $ORIGIN/../${private_libraries})
set_target_properties(tonic_kernels PROPERTIES INSTALL_RPATH $ORIGIN/tonic)
if(TONIC_HIP AND NOT TONIC_HIP_EMULATED)
  set_property(TARGET tonic tonic_kernels tonic_lm APPEND PROPERTY INSTALL_RPATH ${TONIC_ROCM}/lib)
endif()
# Otherwise CMake reserves room in the built files with empty entries, which stand for the current folder.
set_target_properties(tonic tonic_kernels PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH_USE_LINK_PATH ON)

# The host's libcurl is loaded later, and needs the host's own OpenSSL, zlib and zstd. HIP's runtime is
# the host's too.
install(TARGETS tonic RUNTIME_DEPENDENCY_SET needed)
install(RUNTIME_DEPENDENCY_SET needed DESTINATION ${private_libraries}
        PRE_EXCLUDE_REGEXES "^ld-linux" "^libamdhip64" "^lib(c|m|dl|rt|pthread|gcc_s|stdc\\+\\+|crypto|z|zstd|pcre2-8)\\.so")

install(PROGRAMS tools/pipeline.sh TYPE BIN RENAME tonic-pipeline)
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/tonic)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)

# The terms of what is bundled or compiled in.
set(licenses ${CMAKE_INSTALL_DOCDIR}/licenses)
foreach(library libcli11 libfmt libsimdjson libutf8proc libxxhash libyaml-cpp nlohmann-json3)
  install(FILES /usr/share/doc/${library}-dev/copyright DESTINATION ${licenses} RENAME ${library} OPTIONAL)
endforeach()
if(TONIC_PYARROW)
  file(GLOB arrow_licenses ${TONIC_PYARROW}-*.dist-info/licenses/*.txt)
  install(FILES ${arrow_licenses} DESTINATION ${licenses}/arrow)
endif()

set(variant cpu)
if(TONIC_CUDA)
  set(variant cuda)
elseif(TONIC_HIP)
  set(variant hip)
endif()

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_FILE_NAME tonic-${PROJECT_VERSION}-${variant}-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The Tonic authors")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Trains, quantizes and serves language models")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "One program that takes text to a model behind the OpenAI API, on its own kernels.")
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libcurl4, ca-certificates")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "curl, jq")  # For tonic-pipeline.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openmpi-bin")  # For several devices.
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
include(CPack)
