#include "hub/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <openssl/evp.h>

#include <array>
#include <memory>

namespace zerotrain {
namespace {

// libcurl depends on some thirty other libraries, and the system keeps them and its certificates up
// to date. So no package of ours bundles or links it.
class SystemLibrary {
 public:
  explicit SystemLibrary(const char* name) : handle_(::dlopen(name, RTLD_LAZY | RTLD_LOCAL)) {
    if (handle_ != nullptr) return;
    throw HubRefusal(
        "a download needs the system's libcurl and OpenSSL 3 ({}). Install them, as with `apt "
        "install libcurl4 ca-certificates`, or fill the cache with `hf download`",
        ::dlerror());  // NOLINT(concurrency-mt-unsafe)
  }

 protected:
  template <class Function>
  Function* find(const char* name) const {
    void* function = ::dlsym(handle_, name);
    if (function == nullptr) throw HubRefusal("the system's libraries lack {}. Update them", name);
    return reinterpret_cast<Function*>(function);
  }

 private:
  void* handle_;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member
#define ZEROTRAIN_FUNCTION(name) decltype(::name)* name = find<decltype(::name)>(#name)

struct Curl : SystemLibrary {
  Curl() : SystemLibrary("libcurl.so.4") {}

  ZEROTRAIN_FUNCTION(curl_easy_init);
  ZEROTRAIN_FUNCTION(curl_easy_cleanup);
  ZEROTRAIN_FUNCTION(curl_easy_setopt);
  ZEROTRAIN_FUNCTION(curl_easy_perform);
  ZEROTRAIN_FUNCTION(curl_easy_getinfo);
  ZEROTRAIN_FUNCTION(curl_easy_strerror);
};

struct Crypto : SystemLibrary {
  Crypto() : SystemLibrary("libcrypto.so.3") {}

  ZEROTRAIN_FUNCTION(EVP_MD_CTX_new);
  ZEROTRAIN_FUNCTION(EVP_MD_CTX_free);
  ZEROTRAIN_FUNCTION(EVP_get_digestbyname);
  ZEROTRAIN_FUNCTION(EVP_DigestInit);
  ZEROTRAIN_FUNCTION(EVP_DigestUpdate);
  ZEROTRAIN_FUNCTION(EVP_DigestFinal);
};

#undef ZEROTRAIN_FUNCTION

using Sink = std::function<void(std::string_view)>;

// An exception must not pass through libcurl's C frames.
struct Receiver {
  static size_t receive(char* data, size_t /*one*/, size_t size, void* self) {
    auto& receiver = *static_cast<Receiver*>(self);
    try {
      receiver.sink({data, size});
      return size;
    } catch (...) {
      receiver.failure = std::current_exception();
      return 0;
    }
  }

  Sink sink;
  std::exception_ptr failure;
};

void add_header(std::string_view line, HttpResponse& response) {
  const size_t colon = line.find(':');
  const size_t first = line.find_first_not_of(" \r\n", colon + 1);
  if (colon == std::string_view::npos || first == std::string_view::npos) return;
  response.headers[lowercase(line.substr(0, colon))] =
      line.substr(first, line.find_last_not_of(" \r\n") + 1 - first);
}

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) : url_(request.url) {
    if (!curl_) throw Error("cannot start libcurl");
    set(CURLOPT_URL, url_.c_str());
    set(CURLOPT_USERAGENT, "zerotrain");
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
    library_.curl_easy_setopt(curl_.get(), option, value);
  }

  int64_t status() const {
    long status = 0;
    library_.curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  HttpResponse perform(const Sink& body) {
    HttpResponse response;
    Receiver of_body{body};
    Receiver of_headers{[&](std::string_view line) { add_header(line, response); }};
    set(CURLOPT_WRITEFUNCTION, &Receiver::receive);
    set(CURLOPT_WRITEDATA, &of_body);
    set(CURLOPT_HEADERFUNCTION, &Receiver::receive);
    set(CURLOPT_HEADERDATA, &of_headers);
    const CURLcode result = library_.curl_easy_perform(curl_.get());
    if (of_body.failure) std::rethrow_exception(of_body.failure);
    if (result != CURLE_OK) {
      throw NetworkError("{}: {}", url_,
                         error_[0] != '\0' ? error_.data() : library_.curl_easy_strerror(result));
    }
    curl_off_t retry_after = 0;
    library_.curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &retry_after);
    const char* redirect = nullptr;
    library_.curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != nullptr) response.redirect = redirect;
    response.status = status();
    response.retry_after = retry_after;
    return response;
  }

 private:
  Curl library_;
  std::string url_;
  std::array<char, CURL_ERROR_SIZE> error_{};
  std::unique_ptr<CURL, decltype(&::curl_easy_cleanup)> curl_{library_.curl_easy_init(),
                                                              library_.curl_easy_cleanup};
};

}  // namespace

HttpResponse http_head(const HttpRequest& request) {
  Transfer transfer(request);
  transfer.set(CURLOPT_NOBODY, 1L);
  return transfer.perform([](std::string_view /*none*/) {});
}

HttpResponse http_get(const HttpRequest& request, int64_t from, const BodySink& sink) {
  Transfer transfer(request);
  transfer.set(CURLOPT_FOLLOWLOCATION, 1L);
  transfer.set(CURLOPT_MAXREDIRS, long{kMostRedirects});
  if (from > 0) transfer.set(CURLOPT_RANGE, formatted("{}-", from).c_str());
  int64_t received = 0;
  return transfer.perform([&](std::string_view bytes) {
    const int64_t status = transfer.status();
    if (status == 200 || status == 206) sink((status == 206 ? from : 0) + received, bytes);
    received += std::ssize(bytes);
  });
}

std::string digest_of(const char* algorithm, std::string_view prefix, const File& file,
                      const std::function<void()>& progress) {
  const Crypto crypto;
  const std::unique_ptr<EVP_MD_CTX, decltype(&::EVP_MD_CTX_free)> state(crypto.EVP_MD_CTX_new(),
                                                                        crypto.EVP_MD_CTX_free);
  if (crypto.EVP_DigestInit(state.get(), crypto.EVP_get_digestbyname(algorithm)) != 1)
    throw Error("OpenSSL has no {}", algorithm);
  crypto.EVP_DigestUpdate(state.get(), prefix.data(), prefix.size());
  file.for_each_chunk({0, file.size()}, [&](std::string_view chunk) {
    crypto.EVP_DigestUpdate(state.get(), chunk.data(), chunk.size());
    progress();
  });
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  crypto.EVP_DigestFinal(state.get(), digest.data(), &size);
  std::string hex;
  for (unsigned i = 0; i < size; ++i) hex += formatted("{:02x}", digest.at(i));
  return hex;
}

}  // namespace zerotrain
