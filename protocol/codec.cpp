#include "protocol/codec.h"

#include <msgpack/null_visitor.hpp>
#include <msgpack/object.hpp>
#include <msgpack/pack.hpp>
#include <msgpack/unpack.hpp>

#include "core/error.h"
#include "core/text.h"

namespace sandpool::protocol {
namespace {

class Encoder {
 public:
  explicit Encoder(std::string& out) : sink_{out}, packer_(sink_) {}

  void operator()(std::monostate /*nil*/) { packer_.pack_nil(); }
  void operator()(bool flag) { flag ? packer_.pack_true() : packer_.pack_false(); }
  void operator()(uint64_t number) { packer_.pack_uint64(number); }
  void operator()(int64_t number) { packer_.pack_int64(number); }
  void operator()(double number) { packer_.pack_double(number); }
  void operator()(const Bytes& bytes) { binary(bytes.data); }
  void operator()(const std::string& text) {
    if (!is_utf8(text)) return binary(text);
    packer_.pack_str(text.size()).pack_str_body(text.data(), text.size());
  }
  void operator()(const Array& items) {
    packer_.pack_array(items.size());
    for (const Value& item : items) std::visit(*this, item.storage());
  }
  void operator()(const Map& map) {
    packer_.pack_map(map.size());
    for (const auto& [key, value] : map) {
      (*this)(key);
      std::visit(*this, value.storage());
    }
  }

 private:
  struct Sink {
    std::string& out;
    void write(const char* data, size_t size) { out.append(data, size); }
  };

  void binary(const std::string& data) { packer_.pack_bin(data.size()).pack_bin_body(data.data(), data.size()); }

  Sink sink_;
  msgpack::packer<Sink> packer_;
};

/// msgpack-c's own object tree allocates the size that a header claims; this visitor allocates as elements arrive.
class Builder : public msgpack::null_visitor {
 public:
  explicit Builder(size_t max_elements) : max_elements_(max_elements) { open_.reserve(4); }

  bool visit_nil() { return add({}); }
  bool visit_boolean(bool flag) { return add(flag); }
  bool visit_positive_integer(uint64_t number) { return add(number); }
  bool visit_negative_integer(int64_t number) { return add(number); }
  bool visit_float32(float number) { return add(double{number}); }
  bool visit_float64(double number) { return add(number); }
  bool visit_str(const char* data, uint32_t size) { return add(std::string_view(data, size)); }
  bool visit_bin(const char* data, uint32_t size) { return add(Bytes{std::string(std::string_view(data, size))}); }
  bool visit_ext(const char* /*data*/, uint32_t /*size*/) { return refuse("it holds an extension type"); }
  bool start_array(uint32_t /*claimed*/) { return open(Array{}); }
  bool start_map(uint32_t claimed) {
    Map map;
    map.reserve(std::min(claimed, 8U));
    return open(std::move(map));
  }
  bool end_array() { return close(); }
  bool end_map() { return close(); }
  void parse_error(size_t /*parsed*/, size_t at) { refuse(cat("byte ", at, " is not valid MessagePack")); }
  void insufficient_bytes(size_t /*parsed*/, size_t /*at*/) { refuse("it ends in the middle of a value"); }

  Value& root() { return root_; }
  const std::string& problem() const { return problem_; }

 private:
  struct Container {
    Value value;
    bool has_key = false;
  };

  bool refuse(std::string problem) {
    problem_ = std::move(problem);
    return false;
  }

  bool open(Value container) {
    if (open_.size() == kMaxDepth) return refuse(cat("it is nested more than ", kMaxDepth, " deep"));
    open_.push_back({std::move(container)});
    return true;
  }

  bool close() {
    Value finished = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(finished));
  }

  bool add(Value value) {
    if (++elements_ > max_elements_) return refuse(cat("it has more than ", max_elements_, " elements"));
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* items = open_.back().value.get_if<Array>()) {
      items->push_back(std::move(value));
    } else {
      Map& map = *open_.back().value.get_if<Map>();
      if (std::exchange(open_.back().has_key, !open_.back().has_key)) {
        map.back().second = std::move(value);
      } else if (std::string* key = value.text_if()) {
        map.emplace_back(std::move(*key), Value());
      } else {
        return refuse(cat("a map key is ", value.kind()));
      }
    }
    return true;
  }

  size_t max_elements_;
  size_t elements_ = 0;
  std::vector<Container> open_;
  Value root_;
  std::string problem_;
};

[[noreturn]] void unreadable(std::string_view problem) {
  throw Failure(Code::bad_request,
                cat("cannot read the frame: ", problem, "; send one MessagePack map with string keys"));
}

}  // namespace

void encode(const Value& value, std::string& out) {
  Encoder encoder(out);
  std::visit(encoder, value.storage());
}

void encode(const Map& map, std::string& out) {
  Encoder encoder(out);
  encoder(map);
}

Map decode(std::string_view bytes, size_t max_elements) {
  if (bytes.empty()) unreadable("it is empty");
  Builder builder(max_elements);
  size_t used = 0;
  try {
    if (!msgpack::parse(bytes.data(), bytes.size(), used, builder)) unreadable(builder.problem());
  } catch (const msgpack::unpack_error& error) {
    unreadable(error.what());
  }
  Map* map = builder.root().get_if<Map>();
  if (map == nullptr) unreadable(cat("it holds ", builder.root().kind()));
  if (used != bytes.size()) unreadable(cat(bytes.size() - used, " bytes follow the map"));
  return std::move(*map);
}

}  // namespace sandpool::protocol
