cmake_minimum_required(VERSION 3.18)
project(oajax_launcher LANGUAGES CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='')"
  OUTPUT_VARIABLE JAXLIB_DIR
  RESULT_VARIABLE JAXLIB_MISSING)
if(JAXLIB_MISSING)
  message(FATAL_ERROR "Building oajax needs jaxlib, for XLA's FFI headers")
endif()

add_library(launcher MODULE launcher.cc)
set_target_properties(launcher PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
target_compile_features(launcher PRIVATE cxx_std_17)
target_include_directories(launcher SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(launcher PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS launcher DESTINATION oajax/_runtime)

# An editable install reads the kernels from the checkout.
if(NOT SKBUILD_STATE STREQUAL "editable")
  install(DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/../" DESTINATION oajax/kernels PATTERN launcher EXCLUDE)
endif()
