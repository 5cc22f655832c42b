# Each top-level folder is a library, and can include only the headers of the folders that it links to.

# Sets `variable` to the source files in these folders, apart from any main.cpp. A new file needs no entry anywhere.
function(sources_in variable)
  set(all)
  foreach(folder ${ARGN})
    get_filename_component(folder ${folder} ABSOLUTE)
    file(GLOB found ${folder}/*.cpp)
    list(APPEND all ${found})
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder})
  endforeach()
  list(FILTER all EXCLUDE REGEX "/main\\.cpp$")
  set(${variable} ${all} PARENT_SCOPE)
endfunction()

# Lets `target` include from these folders. The root of the tree is on no include path. Instead, each folder has a
# path of its own that holds nothing but a link to it.
function(include_folders target scope)
  foreach(folder ${ARGN})
    set(path ${PROJECT_BINARY_DIR}/include/${folder})
    file(MAKE_DIRECTORY ${path})
    file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${path}/${folder} SYMBOLIC)
    target_include_directories(${target} ${scope} $<BUILD_INTERFACE:${path}>)
  endforeach()
endfunction()

# Makes the library sandpool_NAME of the current folder and its SUBFOLDERS. It USES only folders that come earlier.
function(add_folder name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "USES;SUBFOLDERS")
  sources_in(sources . ${given_SUBFOLDERS})
  add_library(sandpool_${name} STATIC ${sources})
  include_folders(sandpool_${name} PUBLIC ${name})
  foreach(used ${given_USES})
    if(NOT TARGET sandpool_${used})
      message(FATAL_ERROR "${name} cannot use ${used}, which does not come before it in the top CMakeLists.txt")
    endif()
    target_link_libraries(sandpool_${name} PUBLIC sandpool_${used})
  endforeach()
endfunction()

# A program in libexec/ that cannot run under the sanitizers.
function(add_helper name)
  add_executable(${name} ${ARGN})
  set_target_properties(${name} PROPERTIES SANDPOOL_UNSANITIZED ON RUNTIME_OUTPUT_DIRECTORY ${SANDPOOL_LIBEXEC})
endfunction()

# Gives the target a header in which each NAME is a string with the text of the FILE after it.
function(embed_texts target header)
  set(content "#pragma once\n")
  while(ARGN)
    list(POP_FRONT ARGN name file)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
    file(READ ${file} text)
    string(APPEND content "inline constexpr const char* ${name} = R\"embedded(${text})embedded\";\n")
  endwhile()
  file(CONFIGURE OUTPUT generated/${header} @ONLY CONTENT "@content@")
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
endfunction()
