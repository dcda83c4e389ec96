#include "checkpoint/http.h"

#include <curl/curl.h>

#include <array>
#include <memory>

namespace zerotrain {
namespace {

using Sink = std::function<void(std::string_view)>;

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) : url_(request.url) {
    if (!curl_) throw Error("cannot start libcurl");
    set(CURLOPT_URL, url_.c_str());
    set(CURLOPT_USERAGENT, "zerotrain");
    set(CURLOPT_FOLLOWLOCATION, 1L);
    set(CURLOPT_MAXREDIRS, 10L);
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_ERRORBUFFER, error_.data());
    set(CURLOPT_CONNECTTIMEOUT, 10L);
    // A transfer may take hours, but not stand still for minutes.
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, 120L);
    if (request.bearer_token) {
      set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      set(CURLOPT_XOAUTH2_BEARER, request.bearer_token->c_str());
    }
    for (const char* variable : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
      if (const auto bundle = environment(variable)) set(CURLOPT_CAINFO, bundle->c_str());
    }
  }

  template <class Value>
  void set(CURLoption option, Value value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  // Returns the status. `sink` gets what the callback `function` would.
  int64_t perform(CURLoption function, CURLoption data, const Sink& sink) {
    sink_ = &sink;
    set(function, &Transfer::receive);
    set(data, this);
    const CURLcode result = curl_easy_perform(curl_.get());
    if (sink_failure_) std::rethrow_exception(sink_failure_);
    if (result != CURLE_OK) {
      throw NetworkError("{}: {}", url_,
                         error_[0] != '\0' ? error_.data() : curl_easy_strerror(result));
    }
    long status = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

 private:
  // An exception must not pass through libcurl's C frames.
  static size_t receive(char* data, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      (*transfer.sink_)({data, size});
      return size;
    } catch (...) {
      transfer.sink_failure_ = std::current_exception();
      return 0;
    }
  }

  std::string url_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
  const Sink* sink_ = nullptr;
  std::exception_ptr sink_failure_;
};

}  // namespace

HttpResponse http_head(const HttpRequest& request) {
  Transfer transfer(request);
  transfer.set(CURLOPT_NOBODY, 1L);
  HttpResponse response;
  response.status =
      transfer.perform(CURLOPT_HEADERFUNCTION, CURLOPT_HEADERDATA, [&](std::string_view line) {
        const size_t colon = line.find(':');
        const size_t first = line.find_first_not_of(" \r\n", colon + 1);
        if (colon == std::string_view::npos || first == std::string_view::npos) return;
        response.headers[lowercase(line.substr(0, colon))] =
            line.substr(first, line.find_last_not_of(" \r\n") + 1 - first);
      });
  return response;
}

void http_get(const HttpRequest& request, int64_t from, const Sink& sink) {
  Transfer transfer(request);
  transfer.set(CURLOPT_FAILONERROR, 1L);
  transfer.set(CURLOPT_RESUME_FROM_LARGE, static_cast<curl_off_t>(from));
  transfer.perform(CURLOPT_WRITEFUNCTION, CURLOPT_WRITEDATA, sink);
}

}  // namespace zerotrain
