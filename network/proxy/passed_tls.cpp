#include "network/proxy/passed_tls.h"

#include "core/error.h"
#include "network/proxy/hello.h"

namespace sandpool::network::proxy {

void PassedTls::from_guest(std::string_view data) {
  if (stage_ == Stage::encrypted) return out_.to_server.send(data);
  unchecked_.append(data);
  advance();
}

void PassedTls::from_server(std::string_view data) {
  out_.to_guest.send(data);
  if (stage_ != Stage::awaits_answer) return;
  const std::optional<bool> asks = asks_for_another_hello(answer_ += data);
  if (!asks && answer_.size() > 2 * kLargestHello) throw Failure(Code::corrupt, "the server's hello does not end");
  if (!asks) return;
  answer_ = {};
  stage_ = *asks ? Stage::awaits_hello : Stage::encrypted;
  advance();
}

void PassedTls::on_guest_end() {
  guest_has_ended_ = true;
  advance();
}

void PassedTls::advance() {
  if (stage_ == Stage::awaits_hello) check_second_hello();
  if (stage_ == Stage::encrypted) {
    out_.to_server.send(unchecked_.view());
    unchecked_.clear();
  }
  if (guest_has_ended_ && held() == 0) out_.to_server.ended = true;
}

void PassedTls::check_second_hello() {
  // Early data, and a record that is only there for middleboxes, may come first.
  while (!unchecked_.empty() && unchecked_.view()[0] != kHandshakeRecord) {
    const auto record = first_record(unchecked_.view());
    if (!record) return;
    out_.to_server.send(*record);
    unchecked_.consume(record->size());
  }
  const std::optional<ClientHello> hello = read_client_hello(unchecked_.view());
  if (!hello) return;
  stage_ = Stage::encrypted;
  if (hello->name == name_ && !hello->hides_name) return;
  checker_.report_refusal("its second TLS hello has another name", hello->name);
  out_.close(kDeniedAlert);
}

}  // namespace sandpool::network::proxy
