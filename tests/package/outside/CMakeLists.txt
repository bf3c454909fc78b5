cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES C)

find_package(farcopy 0.1 REQUIRED COMPONENTS ${COMPONENTS})
add_executable(program program.c)
target_link_libraries(program PRIVATE farcopy::${LIBRARY})
