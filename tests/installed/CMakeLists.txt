# A project of somebody else's, which uses the installed C++ client.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)
find_package(sandpool 0.1 REQUIRED)
add_executable(user user.cpp)
target_link_libraries(user PRIVATE sandpool::client)
