farcopy_add_conformance(conformance_tcp SOURCES setups.c SETUPS tcp LIBRARIES farcopy_gpu_media)
foreach(setup tls agents)
  farcopy_add_test(conformance_tcp.${setup} COMMAND conformance_tcp ARGS "${setup}/*"
                   LABELS conformance slow TIMEOUT 300)
endforeach()
farcopy_add_test(conformance_tcp.gpu COMMAND conformance_tcp ARGS "gpu/*" LABELS conformance gpu
                 TIMEOUT 300)
foreach(setup gpu gpu_scarce)
  farcopy_add_test(conformance_tcp.${setup}_standin COMMAND conformance_tcp ARGS "${setup}/*"
                   LABELS conformance slow TIMEOUT 300
                   ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/standin)
endforeach()

add_library(farcopy_tcp_testing STATIC duo.c lab.c raw.c relay.c traffic.c)
target_link_libraries(farcopy_tcp_testing PUBLIC farcopy_testing)
set(helpers farcopy_tcp_testing farcopy_harness)

foreach(name calls guards listener scale schedule)
  farcopy_add_test(tcp_${name} SOURCES test_${name}.c INTERNAL LIBRARIES ${helpers})
endforeach()
farcopy_add_test(tcp_connections SOURCES test_connections.c INTERNAL
                 LIBRARIES ${helpers} farcopy_allocator ARGS "-a_million*")
farcopy_add_test(tcp_connections.million COMMAND tcp_connections ARGS "a_million*" LABELS slow
                 TIMEOUT 300)

# Alone in its folder, since an agent loads every library there.
add_library(farcopy_loader MODULE loader.c)
set_target_properties(farcopy_loader PROPERTIES PREFIX "" OUTPUT_NAME loader
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/loader)
target_link_libraries(farcopy_loader PRIVATE farcopy_testing)
farcopy_add_test(tcp_control SOURCES test_control.c INTERNAL LIBRARIES ${helpers}
                 DEPENDS farcopy_loader)

# These mostly wait for their links.
farcopy_add_test(tcp_links SOURCES test_links.c LIBRARIES ${helpers} DEPENDS farcopy_cli
                 ARGS "-*/read" TIMEOUT 300)
farcopy_add_test(tcp_links.read COMMAND tcp_links ARGS "*/read" LABELS slow TIMEOUT 300)
farcopy_add_test(tcp_reach SOURCES test_reach.c LIBRARIES ${helpers} LABELS slow TIMEOUT 300)

# For scripts/bench-links.
farcopy_add_program(measure_links FALSE measure_links.c "${helpers}" "")
