cmake_minimum_required(VERSION 3.16)
project(tensile_examples C)

find_package(TensileMLIR 0.1 REQUIRED)

add_executable(linear linear.c)
target_link_libraries(linear TensileMLIR::tensile)

add_executable(linear_prebuilt linear.c)
target_compile_definitions(linear_prebuilt PRIVATE PREBUILT)
target_link_libraries(linear_prebuilt TensileMLIR::runtime)
