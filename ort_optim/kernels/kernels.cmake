# How the kernels are compiled, for the Python package and for the C++ host alike.

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-ffp-contract=fast>")

# Compile one source for a target, with any further flags. If ORT_OPTIM_BUILD_CACHE names a folder,
# the object is kept there, under a hash of all that goes into it.
function(add_kernel_source target name language source)
  set(folder ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
  set(inputs ${source} ${ARGN} ${CMAKE_SYSTEM_NAME} ${CMAKE_OSX_ARCHITECTURES})
  foreach(setting COMPILER COMPILER_ARG1 COMPILER_TARGET COMPILER_VERSION ARCHITECTURES FLAGS
      FLAGS_${type})
    list(APPEND inputs "${CMAKE_${language}_${setting}}")
  endforeach()
  file(GLOB_RECURSE files ${folder}/src/* ${folder}/*.cmake)
  foreach(file ${files})
    file(SHA256 ${file} hash)
    list(APPEND inputs ${hash})
  endforeach()
  string(SHA256 hash "${inputs}")

  set(cached "$ENV{ORT_OPTIM_BUILD_CACHE}/${name}-${hash}.o")
  if(DEFINED ENV{ORT_OPTIM_BUILD_CACHE})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
    if(EXISTS ${cached})
      target_sources(${target} PRIVATE ${cached})
      return()
    endif()
    string(RANDOM draft)  # Another build may be at the same work.
    add_custom_command(TARGET ${target} POST_BUILD
      COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_OBJECTS:${name}> ${cached}.${draft}
      COMMAND ${CMAKE_COMMAND} -E rename ${cached}.${draft} ${cached})
  endif()
  add_library(${name} OBJECT ${folder}/src/${source})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# All but library.cpp, which registers them.
function(add_cpu_kernels target)
  find_package(Threads REQUIRED)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  add_kernel_source(${target} baseline CXX cpu/maths.cpp -DORT_OPTIM_ISA=baseline)
  include(CheckCXXSymbolExists)
  check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
  if(TARGETS_X86_64)
    set(avx2 -mavx2 -mfma -mf16c)
    add_kernel_source(${target} avx2 CXX cpu/maths.cpp -DORT_OPTIM_ISA=avx2 ${avx2})
    add_kernel_source(${target} avx512 CXX cpu/maths.cpp -DORT_OPTIM_ISA=avx512 -mavx512f ${avx2})
    set(variants -DORT_OPTIM_X86_VARIANTS)
  endif()
  add_kernel_source(${target} backend CXX cpu/backend.cpp ${variants})
  add_kernel_source(${target} operators CXX cpu/operators.cpp ${variants})
endfunction()
