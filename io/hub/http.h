#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/hub/settings.h"

namespace ballast::hub {

struct Response {
  long status = 0;
  // By lower-case name. The hub's own X-Linked-* headers survive its redirect to a storage server.
  std::map<std::string, std::string> headers;
  bool from_hub = true;  // false after a redirect to another server
  std::string fault;     // why the transfer broke off, if it did

  bool ok() const { return fault.empty() && (status == 200 || status == 206); }
  bool is_rate_limited() const { return fault.empty() && status == 429; }
  bool worth_retrying() const { return !fault.empty() || status == 408 || status == 429 || status >= 500; }
  std::string problem() const;
  std::string header(const std::string& name) const;  // empty if absent
  std::optional<int64_t> number(const std::string& name) const;
  std::optional<int64_t> seconds_to_wait() const;  // if the server names a time
  // Returns what follows the "?" in the address of the next page: "" if that address has no query, and nothing if this
  // page is the last.
  std::optional<std::string> next_query() const;
};

struct Request {
  std::string path;  // after the endpoint, escaped
  // Takes the body of a successful response, from `first_byte` on. Without it, only the headers are asked for.
  std::function<void(std::string_view)> receive;
  int64_t first_byte = 0;
  double connect_seconds = 0;
  double total_seconds = 0;  // 0: no limit
  double stall_seconds = 0;  // the longest wait for the next byte; 0: no limit
};

// Requests to the hub over connections that are kept open. It follows redirects, and gives the token to the endpoint's
// own scheme, host and port alone.
class Connection {
 public:
  explicit Connection(const Settings& settings);

  // The endpoint without any password: safe to show.
  const std::string& origin() const { return origin_; }
  bool has_token() const { return !token_.empty(); }

  Response send(const Request& request);

 private:
  Response send_to(const std::string& url, const Request& request);

  std::string endpoint_;
  std::string origin_;
  std::string token_;
  std::string certificates_variable_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Calls `attempt` until its response isn't worth retrying, with pauses, a few times at most. An attempt that advances
// `*progress` isn't counted. A rate limit is waited out, unless it lasts longer than the hub's window of 5 minutes.
Response with_retries(const std::function<Response()>& attempt, const int64_t* progress = nullptr);

// The message for a rate limit that wasn't waited out.
std::string explain_rate_limit(const Connection& connection, const Response& response);

// Percent-encodes all but letters, digits, "-._~" and the characters in `kept`.
std::string escaped(std::string_view text, std::string_view kept = {});

}  // namespace ballast::hub
