// Asio's own implementation, compiled once.
#include <utility>

#include <asio/impl/src.hpp>
