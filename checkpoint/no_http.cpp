// Stands in for http.cpp in a build without libcurl.
#include "checkpoint/http.h"

namespace zerotrain {

HttpResponse http_head(const HttpRequest& /*request*/) {
  throw NetworkError("this zerotrain was built without libcurl");
}

void http_get(const HttpRequest& request, int64_t /*from*/,
              const std::function<void(std::string_view)>& /*sink*/) {
  http_head(request);
}

}  // namespace zerotrain
