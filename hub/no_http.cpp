// Stands in for http.cpp in a build without libcurl or OpenSSL.
#include "hub/http.h"

namespace zerotrain {

HttpResponse http_head(const HttpRequest& /*request*/) {
  throw HubRefusal("this zerotrain was built without libcurl or OpenSSL");
}

HttpResponse http_get(const HttpRequest& request, int64_t /*from*/, const BodySink& /*sink*/) {
  return http_head(request);
}

std::string digest_of(const char* /*algorithm*/, std::string_view /*prefix*/, const File& /*file*/,
                      const std::function<void()>& /*progress*/) {
  throw Error("this zerotrain was built without OpenSSL");
}

}  // namespace zerotrain
