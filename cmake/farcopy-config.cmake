# find_package(farcopy) gives farcopy::farcopy, the shared library.
# With COMPONENTS static it also gives farcopy::farcopy_static, which needs OpenSSL's files.
include(CMakeFindDependencyMacro)
include(${CMAKE_CURRENT_LIST_DIR}/farcopy-shared.cmake)

foreach(farcopy_component IN LISTS farcopy_FIND_COMPONENTS)
  if(farcopy_component STREQUAL "static")
    find_dependency(Threads)
    find_dependency(OpenSSL 1.1.1)
    include(${CMAKE_CURRENT_LIST_DIR}/farcopy-static.cmake)
    set(farcopy_static_FOUND TRUE)
  elseif(farcopy_FIND_REQUIRED_${farcopy_component})
    set(farcopy_FOUND FALSE)
    set(farcopy_NOT_FOUND_MESSAGE "farcopy has no component '${farcopy_component}'")
  endif()
endforeach()
