# What the providers share needs no library.
target_sources(
  farcopy_objects
  PRIVATE ahead.c backend.c cards.c mailbox.c pins.c registration.c room.c topology.c
          initiator/connection.c initiator/holds.c initiator/keys.c initiator/link.c
          initiator/messages.c initiator/operation.c initiator/questions.c initiator/rail.c
          initiator/routes.c initiator/staging.c
          owner/grants.c owner/leases.c owner/messages.c owner/server.c)

file(GLOB providers CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(provider IN LISTS providers)
  get_filename_component(folder ${provider} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
