# Only the header of libibverbs is needed. The library is opened at run time.
set(FARCOPY_RDMA AUTO CACHE STRING "Build the rdma path: AUTO, ON or OFF")
set_property(CACHE FARCOPY_RDMA PROPERTY STRINGS AUTO ON OFF)

if(FARCOPY_RDMA)
  find_path(FARCOPY_VERBS_INCLUDE_DIR infiniband/verbs.h)
endif()
if(FARCOPY_RDMA AND FARCOPY_VERBS_INCLUDE_DIR)
  set_property(GLOBAL PROPERTY farcopy_has_rdma ON)
  target_include_directories(farcopy_objects SYSTEM PRIVATE ${FARCOPY_VERBS_INCLUDE_DIR})
  farcopy_add_backend(rdma backend.c connection.c control.c grant.c link.c operation.c port.c
                      post.c rail.c server.c slots.c topology.c verbs.c)
elseif(FARCOPY_RDMA AND NOT FARCOPY_RDMA STREQUAL AUTO)
  message(FATAL_ERROR "FARCOPY_RDMA is ON, but infiniband/verbs.h is missing")
else()
  message(STATUS "farcopy: building without the rdma path")
  farcopy_add_backend(rdma absent.c)
endif()
