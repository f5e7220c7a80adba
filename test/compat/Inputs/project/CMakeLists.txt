cmake_minimum_required(VERSION 3.18)
project(kernels NONE)

find_package(Tensile 4.41.0 EXACT REQUIRED HIP LLVM)
TensileCreateLibraryFiles("${CMAKE_CURRENT_SOURCE_DIR}/../logic" "${PROJECT_BINARY_DIR}/Tensile"
  MERGE_FILES SEPARATE_ARCHITECTURES LAZY_LIBRARY_LOADING
  ARCHITECTURE gfx940 gfx1100 CODE_OBJECT_VERSION default COMPILER amdclang++
  LIBRARY_FORMAT msgpack TENSILE_ROOT "${Tensile_ROOT}" VAR_PREFIX BLAS)
add_custom_target(blas)
add_dependencies(blas BLAS_LIBRARY_TARGET)
