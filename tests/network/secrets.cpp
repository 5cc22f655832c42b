// How the proxy puts secrets into requests and takes them out of responses, and how they are stored.
#include "core/fd.h"
#include "core/paths.h"
#include "network/keyring.h"
#include "network/proxy/websocket.h"
#include "tests/network/relayed.h"
#include "tests/support/checks.h"
#include "tests/support/daemon.h"

namespace sandpool::testing {
namespace {

namespace proxy = network::proxy;

constexpr const char* kSecret = "k3y/\"k3y+end";
constexpr const char* kStars = "************";

proxy::Redactor redactor_of(const std::string& value) {
  proxy::SandboxState sandbox;
  sandbox.configure({"", {{"KEY", "PLACEHOLDER", value}}});
  return proxy::Redactor(sandbox.secrets);
}

TEST_CASE("a placeholder becomes the value in headers only") {
  const auto request = [](std::string_view key, std::string_view basic, std::string_view added) {
    return cat("POST /PLACEHOLDER HTTP/1.1\r\nHost: site.test\r\nKey: ", key, ",", key, "\r\nAuthorization: Basic ",
               basic, "\r\nContent-Length: 11\r\n", added, "\r\nPLACEHOLDER");
  };
  Relayed relayed(8000, {{"*.test"}}, kSecret);
  CHECK(relayed.guest_says(request("PLACEHOLDER", "eDpQTEFDRUhPTERFUg==", "Accept-Encoding: br\r\n"),
                           GENERATE(1, 9999)) ==
        request(kSecret, "eDprM3kvImszeStlbmQ=", "accept-encoding: identity\r\n"));
  CHECK_THAT(relayed.guest_says("GET / HTTP/1.1\r\nHost: other.test\r\nKey: PLACEHOLDER\r\n\r\n"),
             Contains("Key: PLACEHOLDER"));
  REQUIRE(relayed.sandbox.reports.size() == 1);
  CHECK(relayed.sandbox.reports[0].secret == "KEY");
}

TEST_CASE("a secret is taken out of every part of a response") {
  const auto answer_to = [](const std::string& response) {
    Relayed relayed(80, {{"site.test"}}, kSecret);
    relayed.guest_says("GET / HTTP/1.1\r\nHost: site.test\r\n\r\n");
    return relayed.server_says(response);
  };
  const auto head = [](std::string_view text) {
    return cat("HTTP/1.1 200 ", text, "\r\nKey: ", text, "\r\nTransfer-Encoding: chunked\r\n\r\n");
  };
  CHECK(answer_to(cat(head(kSecret), "5\r\nk3y/\"\r\n7;", "x=y\r\nk3y+end\r\n0\r\nKey: ", kSecret, "\r\n\r\n")) ==
        cat(head(kStars), "c\r\n", kStars, "\r\n0\r\n\r\n"));
  CHECK_THAT(answer_to("HTTP/1.1 200 OK\r\n\r\n"
                       R"(k3y\/\"k3y+end k3y%2F%22k3y%2Bend azN5LyJrM3krZW5k eDprM3kvImszeStlbmQ=)"
                       "\n"),
             EndsWith("************** ****************** **************** eDp***************Q=\n"));
  CHECK_THAT(answer_to(cat("HTTP/1.1 200 OK\r\nContent-Encoding: ", kSecret, "\r\n\r\nbody")), !Contains("end'"));
  for (std::string spelt : {"a+b~~~", "YSBifn5-"}) {
    redactor_of("a b~~~").redact(spelt);
    CHECK(spelt == std::string(spelt.size(), '*'));
  }
  CHECK_THAT(answer_to("HTTP/1.1 200 OK\r\nContent-Encoding: br\r\n\r\nbody"),
             StartsWith("HTTP/1.1 502") && !Contains("body"));
}

TEST_CASE("a stream loses its secrets and nothing else however it is split") {
  Dice dice(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text;
    while (text.size() < 60) text += dice.below(3) == 0 ? " " : std::string(kSecret).substr(0, dice.below(16));
    proxy::Redactor redactor = redactor_of(kSecret);
    std::string whole = text;
    redactor.redact(whole);
    std::string got;
    for (size_t at = 0, piece = 0; at < text.size(); at += piece)
      got += redactor.add(text.substr(at, piece = 1 + dice.below(9)));
    got += redactor.finish();
    INFO(text << "\n" << got);
    REQUIRE(got == whole);
  }
}

TEST_CASE("what is held back of a stream does not tell a right guess from a wrong one") {
  for (const char* guess : {"abcde", "abcdX"})
    CHECK(redactor_of("abcdef123456").add(cat("one line\n{a} ", guess)) == "one line\n{a} ");
  Relayed relayed(80, {{"site.test"}}, kSecret);
  relayed.guest_says("GET / HTTP/1.1\r\nHost: site.test\r\n\r\n");
  relayed.server_says("HTTP/1.1 200 OK\r\nContent-Type: application/grpc\r\n\r\n");
  for (const char* message : {"word", "", "other"})
    CHECK(relayed.server_says('\0' + with_length(4, message), 3) == '\0' + with_length(4, message));
}

TEST_CASE("a WebSocket's message loses its secret across frames") {
  const auto frames = [](const std::string& text) {
    return cat("\x01", with_length(1, text.substr(0, 5)), "\x89", with_length(1, text), "\x80\x7e",
               with_length(2, text.substr(5) + std::string(200, '.')));
  };
  proxy::WebSocketFilter filter(redactor_of(kSecret));
  CHECK(filter.add(frames(kSecret)) == frames(kStars));
  CHECK(filter.add("\x81\x05k3y/\"") == "\x81\x05k3y/\"");
  CHECK_THAT(refusal([&] { filter.add("\xc1\x01x"); }), Contains("cannot be checked"));
}

TEST_CASE("secrets of format 1 open and a later format is refused") {
  network::KeyringFile file = network::KeyringFile::read(SANDPOOL_SAMPLES "/secrets-format-1");
  network::Keyring keyring;
  keyring.replace(file);
  const network::ProxySecret* secret = keyring.find("KEY");
  REQUIRE(secret != nullptr);
  // Checkpoints hold the placeholder, so it must never change.
  CHECK(cat(secret->placeholder, " ", secret->value, " ", secret->hosts.at(1).name, ":", secret->hosts.at(1).port) ==
        "sandpool_secret_181575167ddceff790c9f704dd9803f6 not a real key b.test:80");

  const TempFolder folder;
  file.format = 2;
  file.write(folder / "file");
  CHECK_THAT(refusal([&] { network::KeyringFile::read(folder / "file"); }), Contains("upgrade sandpool"));
}

}  // namespace
}  // namespace sandpool::testing
