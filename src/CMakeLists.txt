# The library is compiled once, as farcopy_objects, and linked as `farcopy` and `farcopy_static`.
# What it must be linked with goes on farcopy_needs.
add_library(farcopy_needs INTERFACE)
target_link_libraries(farcopy_needs INTERFACE Threads::Threads OpenSSL::SSL OpenSSL::Crypto ${CMAKE_DL_LIBS})

file(GLOB sources CONFIGURE_DEPENDS util/*.c memory/*.c core/*.c net/*.c net/*/*.c
     group/*.c window/*.c
     weights/*.c)
add_library(farcopy_objects OBJECT ${sources})
set_target_properties(farcopy_objects PROPERTIES C_VISIBILITY_PRESET hidden)
target_include_directories(farcopy_objects PRIVATE ${PROJECT_SOURCE_DIR}/include .)
target_compile_options(farcopy_objects PRIVATE $<$<COMPILE_LANGUAGE:C>:-fno-semantic-interposition>)
# Copying and checking indices must be vectorized, which GCC does not do at -O2.
target_compile_options(farcopy_objects PRIVATE
                       $<$<AND:$<COMPILE_LANGUAGE:C>,$<CONFIG:RelWithDebInfo>>:-O3>)
target_link_libraries(farcopy_objects PRIVATE farcopy_needs)

# Builds in the backend whose table is `const far_backend far_NAME_backend`.
function(farcopy_add_backend name)
  target_sources(farcopy_objects PRIVATE ${ARGN})
  set_property(GLOBAL APPEND PROPERTY farcopy_backends "BACKEND(${name})")
endfunction()

# The network layer carries blocks itself, as the path `tcp`.
farcopy_add_backend(tcp)

file(GLOB parts CONFIGURE_DEPENDS memory/*/CMakeLists.txt)
file(GLOB backends CONFIGURE_DEPENDS backends/*/CMakeLists.txt)
foreach(part IN LISTS parts backends)
  get_filename_component(folder ${part} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

get_property(builtin GLOBAL PROPERTY farcopy_backends)
list(JOIN builtin "\n" builtin)
file(CONFIGURE OUTPUT builtin_backends.inc CONTENT "${builtin}\n")
target_include_directories(farcopy_objects PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_library(farcopy SHARED $<TARGET_OBJECTS:farcopy_objects>)
add_library(farcopy_static STATIC $<TARGET_OBJECTS:farcopy_objects>)
foreach(library farcopy farcopy_static)
  target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE farcopy_needs)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME farcopy LINKER_LANGUAGE C)
endforeach()
if(NOT SKBUILD) # a wheel cannot hold symbolic links
  set_target_properties(farcopy PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
endif()
# Never unloaded: threads that have exited may still run its destructors.
target_link_options(farcopy PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/farcopy.map
                                    LINKER:-Bsymbolic-functions LINKER:-z,nodelete)
