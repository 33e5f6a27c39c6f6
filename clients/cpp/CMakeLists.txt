cmake_minimum_required(VERSION 3.20)
project(marl_client LANGUAGES CXX)

option(MARL_WERROR "Treat warnings as errors" OFF)

find_package(Protobuf REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)

# Only these messages are needed. Play and Simulate are called by name, so no service is generated.
set(protos tensor space env play simulator)
list(TRANSFORM protos REPLACE ".+" "${root}/proto/marl/v1/\\0.proto" OUTPUT_VARIABLE proto_files)
list(TRANSFORM protos REPLACE ".+" "${generated}/marl/v1/\\0.pb.cc" OUTPUT_VARIABLE proto_sources)
list(TRANSFORM protos REPLACE ".+" "${generated}/marl/v1/\\0.pb.h" OUTPUT_VARIABLE proto_headers)
file(MAKE_DIRECTORY ${generated})
add_custom_command(
  OUTPUT ${proto_sources} ${proto_headers}
  COMMAND protobuf::protoc -I ${root}/proto --cpp_out ${generated} ${proto_files}
  DEPENDS ${proto_files}
  VERBATIM)
add_library(marl_messages ${proto_sources})
target_compile_features(marl_messages PUBLIC cxx_std_20)
target_include_directories(marl_messages SYSTEM PUBLIC ${generated})
target_link_libraries(marl_messages PUBLIC protobuf::libprotobuf)
# Most of the build's time would otherwise go on reading protobuf's headers again and again.
target_precompile_headers(marl_messages PRIVATE <marl/v1/play.pb.h> <chrono> <random>)

# For the targets below, which leaves out the generated code.
add_compile_options(-Wall -Wextra $<$<BOOL:${MARL_WERROR}>:-Werror>)

add_library(marl_client
  src/channel.cc
  src/grpc_stream.cc
  src/options.cc
  src/play.cc
  src/random_agent.cc
  src/rows.cc
  src/simulator.cc
  src/tensor.cc
  src/text.cc)
add_library(marl::client ALIAS marl_client)
set_target_properties(marl_client PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_include_directories(marl_client PUBLIC include)
target_link_libraries(marl_client PUBLIC marl_messages PRIVATE PkgConfig::GRPC)

if(NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  return()
endif()

foreach(name random_agent lowest connect_four simulator)
  add_executable(${name} examples/${name}.cc)
  target_link_libraries(${name} PRIVATE marl::client)
  target_precompile_headers(${name} REUSE_FROM marl_messages)
endforeach()

# The search plays on a clock, so it is optimised whatever the build type.
add_library(connect_four_search examples/connect_four_search.cc)
target_compile_features(connect_four_search PUBLIC cxx_std_20)
target_compile_options(connect_four_search PRIVATE -O2)
target_link_libraries(connect_four PRIVATE connect_four_search)

enable_testing()
foreach(name golden play search simulator)
  add_executable(${name}_test tests/${name}_test.cc)
  target_include_directories(${name}_test PRIVATE src examples)
  target_link_libraries(${name}_test PRIVATE marl::client connect_four_search)
  target_precompile_headers(${name}_test REUSE_FROM marl_messages)
  add_test(NAME ${name} COMMAND ${name}_test WORKING_DIRECTORY ${root}/tests/golden)
endforeach()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS include/*.h src/* examples/* tests/*)
add_custom_target(lint COMMAND clang-format --dry-run --Werror ${sources} VERBATIM)
