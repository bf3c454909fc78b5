# The Python package. pip builds it through this file. So does FARCOPY_PYTHON_PACKAGE, which needs
# no pip and leaves the package in BUILD/python, for PYTHONPATH.
if(SKBUILD OR FARCOPY_PYTHON_PACKAGE)
  set(required REQUIRED)
endif()
find_package(Python 3.10 ${required} COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  farcopy_leave_out("the Python package" "install python3-dev")
  return()
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/farcopy)
file(GLOB sources CONFIGURE_DEPENDS src/*.c)
add_library(farcopy_python MODULE ${sources})
set_target_properties(farcopy_python PROPERTIES PREFIX "" OUTPUT_NAME _native INSTALL_RPATH $ORIGIN
                      LIBRARY_OUTPUT_DIRECTORY ${package} C_VISIBILITY_PRESET hidden)
target_include_directories(farcopy_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(farcopy_python PRIVATE farcopy Python::Module Threads::Threads)
# The stable ABI has had the buffer protocol since 3.11.
if(Python_VERSION VERSION_GREATER_EQUAL 3.11)
  target_compile_definitions(farcopy_python PRIVATE Py_LIMITED_API=0x030B0000)
  set_target_properties(farcopy_python PROPERTIES SUFFIX .abi3.so)
endif()

if(NOT SKBUILD)
  file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/farcopy farcopy/*.*)
  file(MAKE_DIRECTORY ${package})
  foreach(module IN LISTS modules)
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/farcopy/${module} ${package}/${module} SYMBOLIC)
  endforeach()
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_farcopy_redirect.py
       ${CMAKE_CURRENT_BINARY_DIR}/_farcopy_redirect.py SYMBOLIC)
  return()
endif()

install(FILES _farcopy_redirect.py DESTINATION . COMPONENT python)

# Under its usual name, so that a backend from a folder binds to the copy that is already loaded.
set_target_properties(farcopy PROPERTIES SOVERSION 0)
install(TARGETS farcopy_python farcopy LIBRARY DESTINATION farcopy COMPONENT python NAMELINK_SKIP)
add_dependencies(farcopy_python farcopy_cli)
install(TARGETS farcopy_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
