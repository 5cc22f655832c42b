// Secrets that a sandbox can use, but not read.
#include "tests/conformance/online.h"

namespace sandpool::testing {
namespace {

constexpr const char* kValue = "v4lue-of-the-key";
constexpr const char* kMasked = "****************";

struct WithSecret : Online {
  explicit WithSecret(const std::string& config = "") : Online(config) {
    placeholder = add(kValue, {"site.test", "unsigned.test"})["placeholder"].text();
  }

  Value add(const std::string& value, const Array& hosts = {}) {
    return client().call("add_secret", {{"secret", "KEY"}, {"value", value}, {"hosts", hosts}});
  }
  std::string acquire(Map terms = {}) {
    terms.emplace_back("secrets", Array{"KEY"});
    terms.emplace_back("network", Array{"site.test", "shared.test", "unsigned.test"});
    return client().call("acquire", terms)["sandbox"].text();
  }
  /// The credentials that the server gets.
  std::string sent_from(const std::string& sandbox, const std::string& arguments = "https://site.test/") {
    output_in(sandbox, "curl -sS -H \"Authorization: $KEY\" " + arguments);
    const std::string seen = take_seen();
    return std::string(trim(seen.substr(seen.rfind(' ') + 1)));
  }

  std::string placeholder;
};

TEST_CASE("a secret reaches its hosts and never the guest") {
  const TempFolder logs;
  WithSecret rig(cat("audit_log = '", logs / "audit", "'\nproxy_uids = [", geteuid(), "]"));
  const std::string id = rig.acquire();
  CHECK(rig.client().call("stats")["pools"].items().at(0)["hits"].number() == 1);
  CHECK(rig.output_in(id, R"(echo $KEY; curl -sS -H "Authorization: Bearer $KEY" https://site.test/)") ==
        cat(rig.placeholder, "\nGET site.test/ Bearer ", kMasked, "\n"));
  CHECK(rig.take_seen() == cat("GET site.test/ Bearer ", kValue, "\n"));
  CHECK_THAT(rig.output_in(id, R"(curl -sS -u "me:$KEY" https://site.test/)"), Contains("Basic bWU6****"));
  CHECK(rig.take_seen() == "GET site.test/ Basic bWU6djRsdWUtb2YtdGhlLWtleQ==\n");

  CHECK(rig.sent_from(id, "site.test:8000") == rig.placeholder);
  CHECK(rig.sent_from(id, "-k https://shared.test/") == rig.placeholder);
  CHECK(rig.sent_from(id, "-k --location-trusted https://site.test/moved") == rig.placeholder);
  CHECK(rig.sent_from(id, "-H 'Host: shared.test' https://site.test/").empty());
  CHECK(rig.output_in(id, "curl -skv https://shared.test/ 2>&1 | grep -o 'issuer.*'") == "issuer: CN=sites\n");
  rig.take_seen();
  CHECK(rig.output_in(id, "curl -sk -H \"Authorization: $KEY\" https://unsigned.test/; echo $?") == "35\n");
  CHECK(rig.take_seen().empty());
  CHECK(eventually([&] { return rig.daemon().log().find("does not trust its certificate") != std::string::npos; }));

  const Map as_other{{"tenant", "other"}, {"network", Array{"site.test"}}, {"secrets", Array{"KEY"}}};
  CHECK_THAT(refusal([&] { rig.client().call("acquire", as_other); }), Contains("not_found") && Contains("secret add"));
  rig.client().call("add_secret",
                    {{"tenant", "other"}, {"secret", "KEY"}, {"value", "another"}, {"hosts", Array{"site.test"}}});
  rig.client().call("run",
                    shell(cat("curl -sS -H 'Authorization: ", rig.placeholder, "' https://site.test/"), as_other));
  CHECK(rig.take_seen() == cat("GET site.test/ ", rig.placeholder, "\n"));

  const std::string saved = rig.client().checkpoint(id).checkpoint;
  // The placeholder shows that the search can see the guest's memory.
  CHECK(rig.bash(cat("sandpool export ", saved, " - | zstd -dc >all; grep -qa ", rig.placeholder, " all; echo $?; ",
                     "sandpool --json secret ls >>all; sandpool inspect ", id, " >>all; grep -qa ", kValue,
                     " all; echo $?")) == "0\n1\n");
  CHECK(rig.output_in(id, "cat /etc/ssl/certs/ca-certificates.crt $NODE_EXTRA_CA_CERTS | grep -c PRIVATE; true") ==
        "0\n");
  CHECK(eventually([&] { return read_text(logs / "audit").find("export_checkpoint") != std::string::npos; }));
  CHECK(rig.bash(cat("grep secret_used '", logs / "audit", "' | grep ", id, " | grep KEY | grep -c site.test:443")) ==
        "3\n");
  CHECK_THAT(rig.daemon().log() + read_text(logs / "audit"), !Contains(kValue));
}

TEST_CASE_METHOD(WithSecret, "a secret lasts through forks and restores and a crash and can change meanwhile") {
  const std::string id = acquire({{"detached", true}});
  const std::string saved = client().checkpoint(id).checkpoint;
  const std::string copy = client().fork(id).at(0);
  client().restore(id, saved);
  const std::string later = client().call("acquire", {{"checkpoint", saved}})["sandbox"].text();
  for (const std::string& one : {id, copy, later}) CHECK(sent_from(one) == kValue);
  for (const std::string& one : {copy, later}) client().release(one);
  CHECK(bash(cat("sandpool export ", saved,
                 " file && sandpool run -n -c $(sandpool import file) -- sh -c 'echo [$KEY]'")) == "[]\n");

  // All on one connection.
  const auto ask = [&] {
    const Value ran = client().call("run_code", {{"sandbox", id}, {"code", R"(
import http.client, os
if "kept" not in dir(): kept = http.client.HTTPSConnection("site.test"); kept.connect(); kept.auto_open = False
kept.request("GET", "/", headers={"Authorization": os.environ["KEY"]})
print(kept.getresponse().read().split()[-1].decode(), end=""))"}});
    return cat(ran["stdout"].text(), " ", take_seen());
  };
  CHECK(ask() == cat(kMasked, " GET site.test/ ", kValue, "\n"));
  CHECK(add("second")["hosts"].items().size() == 2);
  CHECK(ask() == "****** GET site.test/ second\n");
  restart(SIGKILL);
  CHECK(ask() == "****** GET site.test/ second\n");
  client().call("delete_secret", {{"secret", "KEY"}});
  CHECK(ask() == cat(placeholder, " GET site.test/ ", placeholder, "\n"));

  add("for plain HTTP", {"http://site.test:8000"});
  restart(SIGTERM);
  CHECK(sent_from(id, "site.test:8000") == "HTTP");
  CHECK(sent_from(id, "-k https://site.test/") == placeholder);
  client().release(id);
}

TEST_CASE_METHOD(Terminal, "the CLI takes a secret only on stdin and stores it for the daemon's user alone") {
  CHECK(
      bash(
          R"(printf '\xef\xbb\xbfsix by\r\n' | sandpool secret add B --host A.test,https://b.test:8443/ --host http://c.test
    sandpool secret ls | cut -c1-50)") ==
      "B\nSECRET  HOSTS                                     \nB       A.test,https://b.test:8443/,http://c.test \n");
  for (const auto& [script, message] : std::initializer_list<std::pair<const char*, const char*>>{
           {"sandpool secret add A hunter22 --host a.test", "comes on stdin"},
           {"sandpool secret add A=hunter22 --host a.test", "comes on stdin"},
           {"echo hunter22 | sandpool secret add A", "needs the hosts"},
           {"echo hunter22 | sandpool secret add a-b --host a.test", "letters, digits"},
           {"echo hunter22 | sandpool secret add A --host a.test/path", "HOST[:PORT]"},
           {"echo hunter22 | sandpool secret add A --host public", "HOST[:PORT]"},
           {"printf 'hunter22\\nX: y' | sandpool secret add A --host a.test", "one line"},
           {"echo hunter22é | sandpool secret add A --host a.test", "ASCII"},
           {"echo A=hunter22 | sandpool secret add A --host a.test", "the value alone"},
           {"echo hunter22 | sandpool secret add PATH --host a.test", "choose another"},
           {"sandpool secret add A --host a.test </dev/null", "this has 0"},
           {"sandpool secret rm A", "no secret A"},
           {"sandpool run -n --secret A -- true", "no secret A"}})
    CHECK_THAT(bash(script), Contains(message) && !Contains("hunter22"));

  const std::string folder = parent_path(daemon().socket()) + "/state/secrets";
  const std::string file = cat(folder, "/", names_in(folder).at(0));
  CHECK(bash(cat("stat -c %a '", folder, "' '", file, "'")) == "700\n600\n");
  const std::string whole = read_text(file);
  restart(SIGTERM, [&] { write_text(file, whole.substr(0, whole.size() - 1)); });
  CHECK_THAT(bash("echo hunter22 | sandpool secret add A --host a.test"), Contains("is damaged"));
  restart(SIGTERM, [&] { write_text(file, read_text(file) + whole.back()); });
  CHECK(bash("sandpool secret rm B; sandpool secret ls | wc -l") == "1\n");
}

}  // namespace
}  // namespace sandpool::testing
