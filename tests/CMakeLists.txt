# Each folder here describes its own tests. docs/testing.md says how to add one.
find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET GLOBAL cmocka)

function(farcopy_add_program name internal sources libraries depends)
  add_executable(${name} ${sources})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${libraries} farcopy_testing
                                        $<IF:$<BOOL:${internal}>,farcopy_static,farcopy>)
  if(depends)
    add_dependencies(${name} ${depends})
  endif()
endfunction()

# farcopy_add_test(NAME [SOURCES file...] [INTERNAL] [LIBRARIES library...]
#                  [COMMAND program-or-target] [ARGS argument...] [DEPENDS target...]
#                  [LABELS label...] [TIMEOUT seconds] [ENVIRONMENT NAME=value...] [SERIAL])
#
# With SOURCES it builds the cmocka program NAME, into build/tests/. That is linked with the shared
# library, or under INTERNAL with the static one, whose hidden functions it can then call.
# Without SOURCES it runs COMMAND, which counts as one case unless it prints cmocka's lines.
#
# Labels: `slow` runs in CI alone, once and without sanitizers; `gpu` needs a GPU and skips without
# one; `unsanitized` is left out of the sanitizer builds. The folder's name is a label too.
# SERIAL keeps other tests from running beside it. Exit status 77 means that all of it was skipped.
function(farcopy_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "INTERNAL;SERIAL" "COMMAND;TIMEOUT"
                        "SOURCES;LIBRARIES;ARGS;DEPENDS;LABELS;ENVIRONMENT")
  if(test_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "farcopy_add_test(${name}): unknown arguments ${test_UNPARSED_ARGUMENTS}")
  endif()

  if(test_SOURCES)
    farcopy_add_program(${name} ${test_INTERNAL} "${test_SOURCES}" "${test_LIBRARIES}"
                        "${test_DEPENDS}")
    set(test_COMMAND ${name})
  endif()

  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 120)
  endif()
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  list(APPEND test_LABELS ${folder})
  # Without bytecode, each of many Python processes would compile PyTorch anew.
  list(PREPEND test_ENVIRONMENT FARCOPY_INTERFACES=lo FARCOPY_BUILD=${PROJECT_BINARY_DIR}
                                PYTHONDONTWRITEBYTECODE=)
  add_test(NAME ${name} COMMAND ${test_COMMAND} ${test_ARGS})
  set_tests_properties(
    ${name} PROPERTIES LABELS "${test_LABELS}" TIMEOUT ${test_TIMEOUT} RUN_SERIAL ${test_SERIAL}
                       ENVIRONMENT "${test_ENVIRONMENT}" SKIP_RETURN_CODE 77)
endfunction()

# Stands for tests that cannot be built here, so that a run counts them as skipped and says why.
function(farcopy_skip_tests name reason)
  farcopy_add_test(${name} COMMAND sh ARGS -c "echo 'skipped: ${reason}' && exit 77" LABELS ${ARGN})
endfunction()

# What every test program is compiled with. Headers are named as "core/agent.h", "harness/test.h".
add_library(farcopy_testing INTERFACE)
target_include_directories(farcopy_testing INTERFACE ${PROJECT_SOURCE_DIR}/include
                                                     ${PROJECT_SOURCE_DIR}/src .)
target_link_libraries(farcopy_testing INTERFACE PkgConfig::cmocka Threads::Threads ${CMAKE_DL_LIBS})

# These two come first, since the others call their functions.
file(GLOB areas CONFIGURE_DEPENDS */CMakeLists.txt)
file(GLOB frames CONFIGURE_DEPENDS harness/CMakeLists.txt conformance/CMakeLists.txt)
list(PREPEND areas ${frames})
list(REMOVE_DUPLICATES areas)
foreach(area IN LISTS areas)
  get_filename_component(folder ${area} DIRECTORY)
  add_subdirectory(${folder})
endforeach()

# A folder's test_*.py files are the test python.FOLDER, and those of their cases that are marked
# `slow` are python.FOLDER.slow. They run in the environment that `make test` keeps.
set(FARCOPY_PYTHON ${PROJECT_SOURCE_DIR}/build/venv/bin/python CACHE FILEPATH "Runs pytest")
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
list(TRANSFORM modules REPLACE "/.*" "")
list(REMOVE_DUPLICATES modules)
list(REMOVE_ITEM modules engines) # it runs pytest in a namespace, under a test of its own
foreach(folder IN LISTS modules)
  set(pytest COMMAND ${FARCOPY_PYTHON} ARGS -m pytest -q -ra --color=no -p no:cacheprovider
                                            ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  farcopy_add_test(python.${folder} ${pytest} -m "not slow" LABELS unsanitized TIMEOUT 300)
  farcopy_add_test(python.${folder}.slow ${pytest} -m slow LABELS slow TIMEOUT 1200)
  set_tests_properties(python.${folder} python.${folder}.slow PROPERTIES SKIP_RETURN_CODE 5)
endforeach()
