// The parts of libcurl and OpenSSL that a download needs. The system's libraries are loaded on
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

// A failure that a retry would not mend.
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
  std::string redirect;                        // the full URL of a redirect that was not followed

  // Returns an empty string if the header is absent.
  std::string header(const std::string& name) const {
    return headers.contains(name) ? headers.at(name) : "";
  }
};

// Sends a HEAD request, and follows no redirect.
HttpResponse http_head(const HttpRequest& request);

// Asks for the body from byte `from` on, and passes each chunk to `sink` with its offset in the
// full body, since a server may start again at 0. The body of an error is dropped.
using BodySink = std::function<void(int64_t offset, std::string_view bytes)>;
HttpResponse http_get(const HttpRequest& request, int64_t from, const BodySink& sink);

// The hexadecimal digest of `prefix` followed by the file. `algorithm` is "SHA1" or "SHA256".
std::string digest_of(const char* algorithm, std::string_view prefix, const File& file,
                      const std::function<void()>& progress);

}  // namespace zerotrain
