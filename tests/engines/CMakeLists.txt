# `make test-engines` runs this, and no other target does.
farcopy_add_test(engines COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run LABELS slow TIMEOUT 1500 SERIAL)
