// The convolution of convolution.py, from a program with no Python. Give both the same pass.
//
//     python examples/convolution.py input --export build
//     c++ -O2 examples/convolution.cpp -Ibuild -Lbuild -lconvolution -Wl,-rpath,build -o build/convolution
//     build/convolution input

#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "convolution.h"

// Images are [N, C, 1, H, W], the filter is [C, 1, R, S, K], and its gradient is [K, C, 1, R, S].
constexpr int N = 4, C = 32, K = 32, H = 56, W = 56, R = 3, S = 3, P = H - R + 1, Q = W - S + 1;
constexpr int RUNS = 20;

static void check(tegula_status status) {
  if (status == TEGULA_OK) return;
  std::fprintf(stderr, "%s\n", convolution_last_error());
  std::exit(1);
}

static float* allocated(size_t count) {
  void* buffer;
  check(convolution_buffer_allocate(&buffer, count * sizeof(float)));
  return static_cast<float*>(buffer);
}

int main(int count, char** arguments) {
  const std::string pass = count > 1 ? arguments[1] : "input";
  const bool forward = pass == "forward", input = pass == "input";
  if (!forward && !input && pass != "filter") {
    std::fprintf(stderr, "the pass is forward, input or filter\n");
    return 2;
  }
  tegula_stream stream;
  check(convolution_use_device(0));
  check(convolution_stream_create(&stream));

  std::mt19937 random;
  std::vector<float> x(N * C * H * W), w(C * R * S * K), dy(N * K * P * Q);
  std::vector<float*> buffers;
  for (auto* values : {&x, &w, &dy}) {
    for (float& value : *values) value = std::uniform_real_distribution<float>()(random);
    buffers.push_back(allocated(values->size()));
    check(convolution_buffer_write(buffers.back(), values->data(), values->size() * sizeof(float), stream));
  }
  std::vector<float> found(forward ? dy.size() : input ? x.size() : w.size());
  buffers.push_back(allocated(found.size()));

  std::chrono::steady_clock::time_point start;
  for (int run = -1; run < RUNS; run++) {
    check(convolution(buffers[0], buffers[1], buffers[2], buffers[3], stream));
    if (run >= 0) continue;
    check(convolution_stream_synchronize(stream));  // the first run warms up
    start = std::chrono::steady_clock::now();
  }
  check(convolution_stream_synchronize(stream));
  const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
  check(convolution_buffer_read(found.data(), buffers[3], found.size() * sizeof(float), stream));
  for (float* buffer : buffers) check(convolution_buffer_free(buffer));
  check(convolution_stream_destroy(stream));

  std::vector<double> exact(found.size());
  for (int n = 0; n < N; n++)
    for (int c = 0; c < C; c++)
      for (int k = 0; k < K; k++)
        for (int tap = 0; tap < R * S; tap++)
          for (int p = 0; p < P; p++)
            for (int q = 0; q < Q; q++) {
              const int in = ((n * C + c) * H + p + tap / S) * W + q + tap % S, out = ((n * K + k) * P + p) * Q + q;
              const double weight = w[(c * R * S + tap) * K + k];
              if (forward) exact[out] += x[in] * weight;
              else if (input) exact[in] += dy[out] * weight;
              else exact[(k * C + c) * R * S + tap] += double(x[in]) * dy[out];
            }
  for (size_t at = 0; at < found.size(); at++) {
    if (std::fabs(found[at] - exact[at]) <= 1e-4 * exact[at]) continue;
    std::fprintf(stderr, "element %zu is %g, not %g\n", at, found[at], exact[at]);
    return 1;
  }
  std::printf("The %s pass matches the host's within 1e-4. It takes %.0f us.\n", pass.c_str(), elapsed.count() / RUNS);
}
