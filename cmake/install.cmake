# What `cmake --install` gives. Both package files name their paths relative to themselves, so the
# prefix may be chosen at install time and the tree may be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/farcopy)

# A program that links the static library must link these too. The build may have found them as
# targets or as files of this machine; the installed files say what holds on any other.
set(needed_modules libcrypto)
set(needed_flags -pthread)
set(needed_links "")
get_target_property(needs farcopy_needs INTERFACE_LINK_LIBRARIES)
foreach(need IN LISTS needs)
  if(need MATCHES "^::@")
    continue() # CMake's note of the folder that added the entry
  elseif(need STREQUAL OpenSSL::SSL)
    list(PREPEND needed_modules libssl)
  elseif(need MATCHES "^(.*/lib)?([-_a-z0-9]+)(\\.a|\\.so)?$")
    set(need ${CMAKE_MATCH_2})
    list(APPEND needed_flags -l${need})
  elseif(NOT need MATCHES "^(OpenSSL::Crypto|Threads::Threads)$")
    message(FATAL_ERROR "cmake/install.cmake cannot tell users how to link ${need}")
  endif()
  list(APPEND needed_links "$<INSTALL_INTERFACE:$<LINK_ONLY:${need}>>")
endforeach()
list(JOIN needed_modules " " needed_modules)
list(JOIN needed_flags " " needed_flags)
set_target_properties(
  farcopy_static PROPERTIES INTERFACE_LINK_LIBRARIES
                            "$<BUILD_INTERFACE:$<LINK_ONLY:farcopy_needs>>;${needed_links}")

install(TARGETS farcopy EXPORT shared)
install(TARGETS farcopy_static EXPORT static)
install(TARGETS farcopy_cli)
install(DIRECTORY include/farcopy TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

foreach(linkage shared static)
  install(EXPORT ${linkage} NAMESPACE farcopy:: FILE farcopy-${linkage}.cmake
          DESTINATION ${package_dir})
endforeach()
write_basic_package_version_file(farcopy-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/farcopy-config.cmake ${PROJECT_BINARY_DIR}/farcopy-config-version.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/farcopy.pc.in farcopy.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/farcopy.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
