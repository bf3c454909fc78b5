# cufile.h comes with the CUDA toolkit, or else from `scripts/setup cufile`. Nothing is linked.
set(FARCOPY_GDS AUTO CACHE STRING "Support GPUDirect Storage: AUTO, ON or OFF")
set_property(CACHE FARCOPY_GDS PROPERTY STRINGS AUTO ON OFF)

get_property(cuda_include GLOBAL PROPERTY farcopy_cuda_include)
if(FARCOPY_GDS AND cuda_include)
  find_path(FARCOPY_CUFILE_INCLUDE cufile.h
            HINTS ${cuda_include} ${PROJECT_SOURCE_DIR}/build/cufile/nvidia/cu13/include)
endif()

set(vendor cufile_absent.c)
if(FARCOPY_GDS AND cuda_include AND FARCOPY_CUFILE_INCLUDE)
  set(vendor cufile.c)
  set_property(GLOBAL PROPERTY farcopy_cufile_include ${FARCOPY_CUFILE_INCLUDE})
  target_include_directories(farcopy_objects SYSTEM PRIVATE ${FARCOPY_CUFILE_INCLUDE})
elseif(FARCOPY_GDS AND NOT FARCOPY_GDS STREQUAL AUTO)
  message(FATAL_ERROR "FARCOPY_GDS is ON, but cufile.h or the CUDA toolkit is missing")
else()
  farcopy_leave_out("gds, for GPUDirect Storage" "build with CUDA, after `scripts/setup cufile`")
endif()

farcopy_add_backend(gds backend.c batch.c driver.c entry.c ${vendor})
