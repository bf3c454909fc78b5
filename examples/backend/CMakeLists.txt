# A backend that is built outside farcopy's tree, against the installed files:
#
#   cmake -S . -B build && cmake --build build
#   FARCOPY_BACKEND_DIR=build farcopy info
cmake_minimum_required(VERSION 3.22)
project(farcopy_memcpy_backend LANGUAGES C)

find_package(farcopy 0.1 REQUIRED)
add_library(memcpy_backend MODULE memcpy_backend.c)
target_link_libraries(memcpy_backend PRIVATE farcopy::farcopy)
