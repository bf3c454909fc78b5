# libFuzzer needs the whole library compiled for it by clang, so `run` makes a build of its own.
farcopy_add_test(fuzz COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ARGS ${PROJECT_BINARY_DIR}/fuzz
                 LABELS slow TIMEOUT 600)

# Other builds only compile the targets, which keeps them from rotting and shows them to clang-tidy.
add_custom_target(fuzzers)
get_property(has_s3 GLOBAL PROPERTY farcopy_has_s3)
if(has_s3)
  set(optional s3_answer)
endif()
foreach(name metadata metrics server settings wire safetensors weights_layout weights_message ${optional})
  set(sources ${name}.c fuzz.c ../tcp/raw.c)
  if(name STREQUAL metrics)
    list(APPEND sources ../../cli/activity.c ../../cli/samples.c)
  endif()
  if(CMAKE_C_FLAGS MATCHES fuzzer-no-link)
    farcopy_add_program(fuzz_${name} TRUE "${sources}" m "")
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${name} OBJECT ${name}.c fuzz.c)
    target_link_libraries(fuzz_${name} PRIVATE farcopy_testing)
  endif()
  add_dependencies(fuzzers fuzz_${name})
endforeach()
