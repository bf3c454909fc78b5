# Alone in its folder, since an agent loads every library there.
add_library(farcopy_kit_plugin MODULE plugin.c)
set_target_properties(farcopy_kit_plugin PROPERTIES PREFIX "" OUTPUT_NAME plugin
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/kit-plugin)
target_include_directories(farcopy_kit_plugin PRIVATE ${PROJECT_SOURCE_DIR}/include)

set(shared INTERNAL LIBRARIES farcopy_harness DEPENDS farcopy_kit_plugin)
farcopy_add_test(kit_table SOURCES test_table.c stub.c ${shared})
farcopy_add_test(kit_window_ops SOURCES test_window_ops.c stub.c ../window/ranks.c ${shared})
farcopy_add_test(kit_threads SOURCES test_threads.c LIBRARIES farcopy_harness)
