// The two HTTP requests that downloading a model takes.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "core/error.h"

namespace zerotrain {

// The server could not be reached, or the transfer broke off.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct HttpRequest {
  std::string url;
  std::optional<std::string> bearer_token;  // never sent on to another host
};

struct HttpResponse {
  int64_t status = 0;
  std::map<std::string, std::string> headers;  // by lower-case name; the last, over all redirects
};

HttpResponse http_head(const HttpRequest& request);

// Passes the body, from byte `from` on, to `sink`. An error status is a NetworkError too.
void http_get(const HttpRequest& request, int64_t from,
              const std::function<void(std::string_view)>& sink);

}  // namespace zerotrain
