# Warnings and sanitizers, for every C file of the project.
add_compile_definitions(_GNU_SOURCE)

set(c_flags -Wall -Wextra -Wshadow -Wconversion -Wformat=2 -Wundef -Wvla -Wstrict-prototypes
            -Wmissing-prototypes)
if(FARCOPY_WERROR)
  list(APPEND c_flags -Werror)
endif()
if(CMAKE_C_COMPILER_ID STREQUAL GNU)
  # Messages are cut to their buffers on purpose.
  list(APPEND c_flags -Wno-format-truncation)
  if(FARCOPY_SANITIZE MATCHES undefined)
    # Its checks hide the ranges of values, so conversions that are safe would be warned of.
    list(APPEND c_flags -Wno-conversion -Wno-sign-conversion)
  endif()
  if(FARCOPY_SANITIZE MATCHES thread AND CMAKE_C_COMPILER_VERSION VERSION_GREATER_EQUAL 11)
    # The fences order memory between processes, which ThreadSanitizer does not see anyway.
    list(APPEND c_flags -Wno-tsan)
  endif()
endif()
if(FARCOPY_SANITIZE)
  list(APPEND c_flags -fsanitize=${FARCOPY_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  # Line numbers are all that a report needs, and this halves the time of a build.
  set(CMAKE_C_FLAGS_RELWITHDEBINFO "-O1 -g1")
  add_link_options(-fsanitize=${FARCOPY_SANITIZE})
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:C>:${c_flags}>")
