// What downloading a model takes of libcurl and OpenSSL. They are the system's, and are loaded on
// first use; without them these functions throw HubRefusal.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "core/error.h"
#include "core/file.h"

namespace zerotrain {

// The server could not be reached, or the transfer broke off.
class NetworkError : public Error {
 public:
  using Error::Error;
};

// Asking again would not help.
class HubRefusal : public Error {
 public:
  using Error::Error;
};

constexpr int kMostRedirects = 10;

struct HttpRequest {
  std::string url;
  std::optional<std::string> bearer_token;  // never sent on to another host
};

struct HttpResponse {
  int64_t status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name; the last, over all redirects
  int64_t retry_after = 0;                     // in seconds
  std::string redirect;                        // the whole address, of one that was not followed

  // Empty if there is none.
  std::string header(const std::string& name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }
};

// It follows no redirect.
HttpResponse http_head(const HttpRequest& request);

// Asks for the body from byte `from` on, and passes it to `sink` with its place in the whole: a
// server may start again at 0. The body of an error is dropped.
using BodySink = std::function<void(int64_t offset, std::string_view bytes)>;
HttpResponse http_get(const HttpRequest& request, int64_t from, const BodySink& sink);

// In hexadecimal, of `prefix` and then the file. `algorithm` is "SHA1" or "SHA256".
std::string digest_of(const char* algorithm, std::string_view prefix, const File& file,
                      const std::function<void()>& progress);

}  // namespace zerotrain
