#include "network/proxy/hello.h"

#include "core/error.h"
#include "core/host_names.h"
#include "core/text.h"

namespace sandpool::network::proxy {
namespace {

constexpr size_t kRecordHeader = 5;
constexpr size_t kMessageHeader = 4;
constexpr size_t kVersionAndRandom = 34;
enum Extension : size_t { server_name = 0, protocols = 16, encrypted_hello = 0xfe0d, encrypted_name = 0xffce };

void require_sound(bool condition) {
  if (!condition) throw Failure(Code::bad_request, "its TLS hello cannot be read");
}

struct Cursor {
  std::string_view rest;

  std::string_view take(size_t count) {
    require_sound(count <= rest.size());
    return std::exchange(rest, rest.substr(count)).substr(0, count);
  }
  size_t number(size_t bytes) {
    size_t value = 0;
    for (const char byte : take(bytes)) value = value << 8 | static_cast<uint8_t>(byte);
    return value;
  }
  /// What follows a length of that many bytes.
  Cursor part(size_t length_bytes) { return {take(number(length_bytes))}; }
  Cursor last_part(size_t length_bytes) {
    const Cursor found = part(length_bytes);
    require_sound(rest.empty());
    return found;
  }
};

void read_extension(size_t type, Cursor data, ClientHello& hello) {
  if (type == server_name) {
    Cursor names = data.last_part(2);
    require_sound(hello.name.empty() && names.number(1) == 0);
    hello.name = host_name(names.last_part(2).rest);
    require_sound(!hello.name.empty());
  } else if (type == protocols) {
    for (Cursor list = data.last_part(2); !list.rest.empty();) hello.protocols.emplace_back(list.part(1).rest);
  } else if (type == encrypted_hello || type == encrypted_name) {
    hello.hides_name = true;
  }
}

}  // namespace

std::optional<std::string_view> first_record(std::string_view records) {
  if (records.size() < kRecordHeader) return {};
  const size_t size = kRecordHeader + Cursor{records.substr(3)}.number(2);
  return records.size() >= size ? std::optional(records.substr(0, size)) : std::nullopt;
}

std::optional<ClientHello> read_client_hello(std::string_view records) {
  ClientHello hello;
  std::string message;
  while (message.size() < kMessageHeader ||
         message.size() < kMessageHeader + Cursor{std::string_view(message).substr(1)}.number(3)) {
    const auto record = first_record(records.substr(hello.size));
    require_sound((record ? hello.size + record->size() : records.size()) <= kLargestHello);
    require_sound(records.size() == hello.size || records[hello.size] == kHandshakeRecord);
    if (!record) return {};
    message += record->substr(kRecordHeader);
    hello.size += record->size();
  }
  Cursor whole{message};
  require_sound(whole.number(1) == 1);
  Cursor body = whole.last_part(3);
  body.take(kVersionAndRandom);
  for (const size_t length_bytes : {1, 2, 1}) body.part(length_bytes);  // the session, the ciphers, the compression
  for (Cursor extensions = body.rest.empty() ? body : body.last_part(2); !extensions.rest.empty();) {
    const size_t type = extensions.number(2);
    read_extension(type, extensions.part(2), hello);
  }
  return hello;
}

// Such a request is a ServerHello with a fixed value in place of its random one.
std::optional<bool> asks_for_another_hello(std::string_view records) {
  constexpr std::string_view kMark = "cf21ad74e59a6111be1d8c021e65b891c2a211167abb8c5e079e09e2c8a8339c";
  std::string message;
  while (message.size() < kMessageHeader + kVersionAndRandom) {
    if (!records.empty() && records[0] != kHandshakeRecord) return false;
    const auto record = first_record(records);
    if (!record) return {};
    message += record->substr(kRecordHeader);
    records.remove_prefix(record->size());
  }
  return hex(message.substr(kMessageHeader + 2, kMark.size() / 2)) == kMark;
}

}  // namespace sandpool::network::proxy
